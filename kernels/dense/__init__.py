"""The fused DenseNet: one schedule over a small set of primitives."""
