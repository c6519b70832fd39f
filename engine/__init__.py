"""Settings, model, training, run folder, report and command line."""
