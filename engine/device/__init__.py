"""The machine: its processor and GPU, child processes for first trials, and what was measured on it."""
