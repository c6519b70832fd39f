"""Lanes: the streams or threads on which replicates run side by side."""
