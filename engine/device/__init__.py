"""The machine: its processor and GPU, child processes for dry runs, and what was measured on it."""
