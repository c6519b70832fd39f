"""On a processor with AMX, `auto` times our kernels against stock bf16. Processors and timings are made up."""

import pytest
import torch

from endoshot import Options, Settings
from endoshot.engine.backbones import densenet
from endoshot.engine.configure import for_training
from endoshot.engine.configure.capacity import lane_bytes
from endoshot.engine.device import machine
from endoshot.engine.lanes.dry_run import frames_per_second, random_task
from endoshot.kernels import processor as kernels_processor

CPU, SMALL = torch.device("cpu"), Settings(backbone="densenet21", image_size=32, batch_size=8, epochs=1)
AMX, AVX512 = "amx", "avx512bf16"
OURS, STOCK = ("fused", "bf16"), ("reference", "bf16")


@pytest.fixture
def processor(monkeypatch, tmp_path):
    """One on which `fused` trains 10 frames/s. Returns the list of what has been timed, with its lanes."""

    def pretend(instructions, stock_rate, lead=1.6, name="Made up"):
        def rate(lanes, job, seconds):
            compute = lanes[0].compute
            timed.append((compute.backend, compute.precision, len(lanes)))
            return stock_rate if compute.backend == "reference" else 10

        timed = []
        (tmp_path / "cpuinfo").write_text(f"model\t\t: 143\nmodel name\t: {name}\n")
        monkeypatch.setattr(kernels_processor, "CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(kernels_processor, "instruction_set", lambda: instructions)
        monkeypatch.setattr(densenet, "bf16_lead", lambda primitives: lead)
        monkeypatch.setattr(for_training, "has_amx", kernels_processor.has_amx)
        monkeypatch.setattr(for_training, "frames_per_second", rate)
        return timed

    return pretend


def choose(**options):
    shape = random_task(SMALL, CPU, 16, 8, width=8)[0].shape
    compute, _ = for_training.choose_on_cpu(Options(concurrency=2, **options), [shape], 2)
    return compute.backend, compute.precision


@pytest.mark.parametrize(
    ("stock_rate", "lead", "ours", "taken"),
    [
        (12, 1.6, "bf16", STOCK),
        (8, 1.6, "bf16", OURS),
        (12, 1, "fp32", STOCK),
        (8, 1, "fp32", ("fused", "fp32")),
    ],
)
def test_the_faster_is_taken_and_said(processor, heard, stock_rate, lead, ours, taken):
    timed = processor(AMX, stock_rate, lead)
    assert choose() == taken
    assert timed == [("fused", ours, 2), ("reference", "bf16", 2)]
    assert heard[-1].startswith(f"Taking {taken[0]} in {taken[1]}:")
    assert heard[-1].endswith(f"10.0 frames/s, and stock PyTorch with AMX {stock_rate}.0")


@pytest.mark.parametrize(
    ("instructions", "options", "taken"),
    [(AVX512, {}, OURS), (AMX, {"backend": "fused"}, OURS), (AMX, {"precision": "fp32"}, ("fused", "fp32"))],
)
def test_nothing_is_timed_without_amx_or_against_the_users_choice(processor, instructions, options, taken):
    timed = processor(instructions, 12)
    assert (choose(**options), timed) == (taken, [])


def test_stock_is_passed_over_where_only_ours_fits(processor, monkeypatch):
    timed, shape = processor(AMX, 12), random_task(SMALL, CPU, 16, 8, width=8)[0].shape
    room = lane_bytes(shape, machine.Compute(CPU, *OURS, 1))
    monkeypatch.setattr(for_training, "free_memory", lambda device: room)
    assert (choose(), timed) == (OURS, [])


def test_the_timings_are_remembered_for_that_processor(processor):
    processor(AMX, 12)
    assert choose() == STOCK
    timed = processor(AMX, 8)
    assert (choose(), timed) == (STOCK, [])
    processor(AMX, 8, name="Another")
    assert choose() == OURS


def test_both_candidates_take_real_steps(processor, monkeypatch):
    def rate(lanes, job, seconds):
        frames_per_second(lanes, job, 0)
        moved[lanes[0].compute.backend] = [bool(lane.buffers.first_moment.any()) for lane in lanes]
        return 1

    processor(AMX, 12)
    moved = {}
    monkeypatch.setattr(for_training, "frames_per_second", rate)
    assert choose() == OURS
    assert moved == {"fused": [True, True], "reference": [True, True]}


@pytest.mark.parametrize(("first", "later", "began"), [(12, 8, STOCK), (8, 12, OURS)])
def test_a_run_records_its_choice_and_resumes_with_it(
    processor, tiny, tmp_path, no_report, monkeypatch, heard, first, later, began
):
    def train(replicates):
        run = tiny.train(tmp_path / "run", precision="auto", replicates=replicates, epochs=1)
        assert len(run.finished("phrases-zscore")) == replicates
        return run.record.configuration["backend"], run.record.configuration["precision"]

    processor(AMX, first)
    assert train(1) == began
    assert f"back end {began[0]}, precision bf16" in " ".join(heard)
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / "another cache"))
    timed = processor(AMX, later)
    assert (train(2), timed) == (began, [])
