"""The run folder: where each file lies, and how it is read and written."""
