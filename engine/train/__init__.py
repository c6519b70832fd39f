"""A study from start to end: the pool of lanes, the training loop, and what they write."""
