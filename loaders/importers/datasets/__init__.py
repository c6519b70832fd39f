"""The readers of published datasets that have a layout of its own."""
