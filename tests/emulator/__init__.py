"""Runs the PTX that Triton compiles for a GPU on the CPU, and watches every access to memory.

    def scenario(size):                      # a top-level function of a file in tests/
        ...                                  # launch kernels on CPU tensors
        return relative_error(got, want)

    def test_it(emulator):                   # the fixture runs a test for sm_80, sm_90 and sm_120
        assert emulator.run(scenario, 100) < 1e-2

A launch goes through `process`, Triton's own JIT and C launcher, `libcuda.c` and `driver` to `block`, which runs
one block after another, each with all its threads in step. A register is an array with a value for each thread.
So a race never spoils a result here. Instead, `global_memory` and `shared_memory` note who touches each byte, and
raise as soon as the result could depend on the order of blocks, warps or asynchronous instructions.

It cannot see a fault of the assembler, a race between the threads of one warp, or a warp that overwrites global
memory which another warp of its block has yet to read (Triton's redundant loads do that harmlessly). Approximate
instructions are exact here. It knows nothing of streams, graphs or time.
"""
