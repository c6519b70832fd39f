"""Using what was trained: predicting, exporting, and scoring any model's output."""
