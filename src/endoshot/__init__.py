"""Generalized zero-shot, multi-label recognition of surgical instruments."""

__version__ = "0.1.0"
