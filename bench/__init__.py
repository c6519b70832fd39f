"""Benchmarks, and the peers that they are timed against."""
