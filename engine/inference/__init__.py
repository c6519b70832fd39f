"""Using a model: predicting, evaluating, explaining and exporting; and scoring any model's output."""
