"""The Triton side of the small kernels. It is imported on first use, so that a CPU run never loads Triton."""
