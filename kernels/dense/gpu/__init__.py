"""The DenseNet primitives as Triton kernels.

Every kernel sees a map as a matrix with one row per pixel. Rows are counted in 32 bits and a tile's offset in
64. A program owns the tile that it writes, and reads nothing that another program of its launch writes. Sums
over rows go through per-program partial sums, which a later launch adds in a fixed order.
"""
