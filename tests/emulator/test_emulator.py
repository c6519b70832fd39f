"""The emulator sees each kind of fault, and computes what the PTX manual says."""

import pytest
import torch

from emulator.block import Launch, Program
from emulator.faults import BadAddress, BlockRace, MissingBarrier, MissingWait, Unsupported
from endoshot.kernels.dense.cases import make_case
from endoshot.kernels.dense.gpu.forward.conv3x3 import launch_conv3x3
from endoshot.kernels.dense.gpu.tiles import choose_tile

# Each thread starts with the addresses of a word of its own: %cell in the tensor, %slot in shared memory.
# %across is the slot of a thread in a neighbouring warp, and %r0 numbers the threads of the whole launch.
KERNEL = """
.visible .entry planted(.param .u64 cells)
{
    .reg .pred %p<3>;
    .reg .b16 %h<3>;
    .reg .b32 %r<12>, %thread, %slot, %across;
    .reg .b64 %rd<3>, %cell;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %r0, %ctaid.x, %ntid.x, %thread;
    ld.param.u64 %rd0, [cells];
    mad.wide.u32 %cell, %r0, 4, %rd0;
    mad.lo.u32 %slot, %thread, 4, global_smem;
    xor.b32 %across, %slot, 128;
    BODY
    ret;
}
"""
THREADS, BLOCKS = 256, 2


def run(body, cells=None):
    """The tensor's words after a launch."""
    cells = torch.zeros(BLOCKS * THREADS, dtype=torch.int32) if cells is None else cells
    launch = Launch((BLOCKS, 1, 1), THREADS, 4 * THREADS, [cells.data_ptr()])
    Program(KERNEL.replace("BODY", body)).run(launch, [cells])
    return cells


def only_if(comparison, a, b):
    return f"setp.{comparison}.u32 %p0, {a}, {b}; @%p0"


LOAD, STORE = "ld.shared.b32 %r1, [%slot];", "st.shared.b32 [%slot], %thread;"
LOAD_ACROSS, STORE_ACROSS = "ld.shared.b32 %r1, [%across];", "st.shared.b32 [%across], %thread;"
STORE_FIRST_SLOT = "st.shared.b32 [global_smem], %thread;"
LOAD_NEXT_SLOT, LOAD_TWO_SLOTS = "ld.shared.b32 %r1, [%slot+4];", "ld.shared.b64 %rd1, [%slot];"
LOAD_NEXT_CELL, LOAD_TWO_CELLS = "ld.global.b32 %r1, [%cell+4];", "ld.global.b64 %rd1, [%cell];"
STORE_CELL, STORE_PREVIOUS_CELL = "st.global.b32 [%cell], 1;", "st.global.b32 [%cell+-4], 1;"
LOAD_CELL_ACROSS = "xor.b32 %r2, %r0, 32; mad.wide.u32 %rd1, %r2, 4, %rd0; ld.global.b32 %r1, [%rd1];"
BARRIER, FENCE = "bar.sync 0;", "fence.proxy.async.shared::cta;"
COPY = "cp.async.ca.shared.global [%slot], [%cell], 4; cp.async.commit_group;"
COPY_WAIT, PRODUCT_WAIT = "cp.async.wait_group 0;", "wgmma.wait_group.sync.aligned 0;"
# The descriptor points at the first 256 bytes of shared memory.
PRODUCT = """
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16
        {%r4, %r5, %r6, %r7}, {%r8, %r9, %r10, %r11}, 0x80040, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
"""

# For each fault: a part of its message, then a kernel in three parts, of which the middle one prevents it.
OMISSIONS = {
    MissingBarrier: [
        ("reads shared memory that another warp wrote", STORE, BARRIER, LOAD_ACROSS),
        ("reads shared memory that another warp wrote", COPY + BARRIER + COPY_WAIT, BARRIER, LOAD_ACROSS),
        ("overwrites shared memory that another warp read", LOAD_ACROSS, BARRIER, STORE),
        ("overwrites shared memory that another warp wrote", STORE, BARRIER, STORE_ACROSS),
        ("two warps store different values", "", only_if("eq", "%thread", 0), STORE_FIRST_SLOT),
        ("reads global memory that another warp wrote", STORE_CELL, BARRIER, LOAD_CELL_ACROSS),
        ("written since the last barrier", STORE + FENCE, BARRIER, PRODUCT),
        ("no fence.proxy.async", STORE, FENCE, BARRIER + PRODUCT),
        ("another warpgroup's wgmma", PRODUCT + PRODUCT_WAIT, BARRIER, STORE),
    ],
    MissingWait: [
        ("reads the target of a cp.async", COPY, COPY_WAIT, LOAD),
        ("reads the target of a cp.async", COPY + "cp.async.wait_group 1;", COPY_WAIT, LOAD),
        ("overwrites the target of a cp.async", COPY, COPY_WAIT, STORE),
        ("a wgmma reads the target of a cp.async", COPY, COPY_WAIT, BARRIER + PRODUCT),
        ("overwrites the operand of a wgmma", PRODUCT, PRODUCT_WAIT, BARRIER + STORE),
        ("the result of a wgmma", PRODUCT + "mov.b32 %r1, %r4;", PRODUCT_WAIT, "add.f32 %r2, %r1, %r1;"),
    ],
    BadAddress: [
        ("global read lies outside", "", only_if("lt", "%r0", BLOCKS * THREADS - 1), LOAD_NEXT_CELL),
        ("global write lies outside", "", only_if("gt", "%r0", 0), STORE_PREVIOUS_CELL),
        ("outside the block's shared memory", "", only_if("lt", "%thread", THREADS - 1), LOAD_NEXT_SLOT),
        ("global read of 8 bytes is misaligned", "", "and.b64 %cell, %cell, -8;", LOAD_TWO_CELLS),
        ("shared access of 8 bytes is misaligned", "", "and.b32 %slot, %slot, -8;", LOAD_TWO_SLOTS),
    ],
}


@pytest.mark.parametrize(
    ("fault", "message", "before", "needed", "after"),
    [pytest.param(fault, *case, id=case[0]) for fault, cases in OMISSIONS.items() for case in cases],
)
def test_an_omission_is_seen_and_the_complete_kernel_passes(fault, message, before, needed, after):
    run(f"{before} {needed} {after}")
    with pytest.raises(fault, match=message):
        run(f"{before} {after}")


ACCESSES = {
    "read": "ld.global.b32 %r1, [%rd0];",
    "write": "st.global.b32 [%rd0], 1;",
    "atomic": "atom.global.gpu.relaxed.add.u32 %r1, [%rd0], 1;",
}


@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
def test_two_blocks_share_a_cell_only_to_read_or_to_update_atomically(first, second):
    body = f"setp.eq.u32 %p0|%p1, %ctaid.x, 0; @%p0 {ACCESSES[first]} @%p1 {ACCESSES[second]}"
    if first == second != "write":
        assert run(body)[0] == (BLOCKS * THREADS if first == "atomic" else 0)
    else:
        with pytest.raises(BlockRace):
            run(body)


def test_the_gaps_of_a_slice_are_out_of_bounds():
    columns = torch.zeros(BLOCKS * THREADS, 2, dtype=torch.int32)
    run("mad.wide.u32 %cell, %r0, 8, %rd0; st.global.b32 [%cell], 1;", columns[:, 0])
    assert columns.sum(0).tolist() == [BLOCKS * THREADS, 0]
    with pytest.raises(BadAddress, match="outside"):
        run("st.global.b32 [%cell], 1;", columns[:, 0])


def test_threads_that_part_meet_again_at_a_barrier():
    body = f"""
        setp.lt.u32 %p0, %thread, 32;
        @%p0 bra FIRST_WARP;
    JOIN:
        {BARRIER}
        ld.shared.b32 %r1, [global_smem];
        st.global.b32 [%cell], %r1;
        ret;
    FIRST_WARP:
        st.shared.b32 [global_smem], 7;
        bra JOIN;
    """
    assert (run(body) == 7).all()
    with pytest.raises(MissingBarrier, match="different barriers"):
        run(body.replace("bra JOIN;", BARRIER))


@pytest.mark.parametrize(
    "instruction",
    [
        "brev.b32 %r1, %r0;",
        "add.rz.f32 %r1, %r0, %r0;",
        "mov.u32 %r1, %clock;",
        "ld.b32 %r1, [%cell];",
        "atom.global.add.f32 %r1, [%cell], %r0;",
        ".local .b32 spilled;",
    ],
)
def test_unknown_ptx_is_refused(instruction):
    with pytest.raises(Unsupported):
        run(instruction)


# In bf16, 0x3F80 is 1, 0x4000 is 2, 0x4040 is 3 and 0xC000 is -2.
RESULTS = {
    "div.s32 %r1, -7, 2;": -3,
    "rem.s32 %r1, -7, 2;": -1,
    "mul.hi.s32 %r1, -2, 0x40000000;": -1,
    "mul.hi.u64 %rd1, -1, 5; cvt.u32.u64 %r1, %rd1;": 4,
    "add.s16x2 %r1, 0x0001FFFF, 0x00020002;": 0x00030001,
    "shr.s32 %r1, -8, 40;": -1,
    "shl.b32 %r1, 1, 32;": 0,
    "shf.l.wrap.b32 %r1, 0xF0000000, 1, 36;": 0x1F,
    "bfe.s32 %r1, 0x60, 4, 3;": -2,
    "bfe.u32 %r1, 0x60, 4, 3;": 6,
    "bfi.b32 %r1, 0xFA, 0x111, 4, 4;": 0x1A1,
    "prmt.b32 %r1, 0x33221180, 0x77665544, 0x8741U;": 0xFF774411,
    "lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x1E;": 0x1E,
    "mov.b32 {%h0, %h1}, 0x00010002; mov.b32 %r1, {%h1, %h0};": 0x00020001,
    "cvt.rzi.s32.f32 %r1, 0fC0200000;": -2,
    "cvt.rzi.s32.f32 %r1, 0f7F800000;": 0x7FFFFFFF,
    "cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000;": 0x3F803F82,  # both are ties
    "cvt.rn.relu.bf16x2.f32 %r1, 0fC0000000, 0f40000000;": 0x00004000,
    "fma.rn.bf16x2 %r1, 0x40003F80, 0x3F80C000, 0x3F803F80;": 0x4040BF80,
    "fma.rn.relu.bf16x2 %r1, 0x40003F80, 0x3F80C000, 0x3F803F80;": 0x40400000,
    "sub.rn.f32.bf16 %r1, 0x4040, 0f3F800000;": 0x40000000,
    "fma.rn.f32.bf16 %r1, 0x4040, 0x4000, 0fC0400000;": 0x40400000,
    "sub.rn.f32x2 %rd1, 0x3F80000040400000, 0x404000003F800000; mov.b64 {%r1, %r2}, %rd1;": 0x40000000,
    "sub.rn.f32x2 %rd1, 0x3F80000040400000, 0x404000003F800000; mov.b64 {%r2, %r1}, %rd1;": 0xC0000000,
    "max.bf16x2 %r1, 0x7FC0C000, 0x3F803F80;": 0x3F803F80,
    "max.NaN.bf16x2 %r1, 0x7FC0C000, 0x3F803F80;": 0x7FFF3F80,
    "mul.ftz.f32 %r1, 0f00000001, 0f40000000;": 0,
    "set.gt.u32.bf16x2 %r1, 0x4000C000, 0;": 0xFFFF0000,
    "setp.gt.bf16x2 %p0|%p1, 0x4000C000, 0; selp.b32 %r1, 1, 0, %p0; @%p1 add.s32 %r1, %r1, 2;": 2,
    "setp.ne.f32 %p0, 0f7FC00000, 0; selp.b32 %r1, 1, 0, %p0;": 0,
    "setp.neu.f32 %p0, 0f7FC00000, 0; selp.b32 %r1, 1, 0, %p0;": 1,
    "setp.eq.s32 %p1, 0, 0; setp.lt.and.s32 %p0, -1, 0, !%p1; selp.b32 %r1, 1, 0, %p0;": 0,
    "st.shared.b8 [%slot], 0xFE; ld.shared.s8 %r1, [%slot];": -2,
    "shfl.sync.idx.b32 %r1, %laneid, 5, 31, -1;": 5,
    "redux.sync.add.s32 %r1, %laneid, -1;": 31 * 32 // 2,
}


@pytest.mark.parametrize("code", RESULTS)
def test_an_instruction_gives_the_documented_bits(code):
    words = run(f"{code} st.global.b32 [%cell], %r1;").tolist()
    assert {word % 2**32 for word in words} == {RESULTS[code] % 2**32}


def convolve():
    x, _, w, out, _ = make_case("conv3x3", 1, 7, 7, 128, torch.bfloat16, "cpu").arguments
    launch_conv3x3(x, torch.ones(128, 2), w, out, True, choose_tile({}, "conv3x3", x))


@pytest.mark.parametrize(
    ("without", "fault"),
    [(r"bar\.sync\s+0;", MissingBarrier), (r"cp\.async\.wait_group\s+\d+;", MissingWait)],
    ids=["barriers", "cp.async waits"],
)
def test_a_compiled_kernel_fails_without_its(emulator, without, fault):
    with pytest.raises(fault, match="in _conv3x3"):
        emulator.run(convolve, without=without)


@pytest.mark.parametrize("emulator", [90], indirect=True)
def test_a_compiled_kernel_fails_without_its_wgmma_waits(emulator):
    with pytest.raises(MissingWait, match="wgmma"):
        emulator.run(convolve, without=r"wgmma\.wait_group\S*\s+\d+;")


def fill(size, limit, stride):
    """Two programs write 32 cells each, below `limit` and `stride` apart."""
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(out, limit, stride):
        index = tl.program_id(0) * stride + tl.arange(0, 32)
        tl.store(out + index, index, index < limit)

    out = torch.zeros(64, dtype=torch.int32)[:size]
    kernel[(2,)](out, limit, stride)
    return out.tolist()


def test_a_wrong_mask_or_overlapping_tiles_fail_in_a_compiled_kernel(emulator):
    assert emulator.run(fill, 50, 50, 32) == list(range(50))
    assert emulator.launched == {"kernel": 1}
    with pytest.raises(BadAddress):
        emulator.run(fill, 50, 51, 32)
    with pytest.raises(BlockRace):
        emulator.run(fill, 50, 50, 31)
