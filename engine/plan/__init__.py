"""From tables and settings to jobs that are ready to train, or to the reason why they are not."""
