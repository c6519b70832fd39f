"""Choosing a back end, precision, threads and lanes, and building lanes that have passed their checks."""
