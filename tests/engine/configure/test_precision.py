"""bf16 on a CPU: when `auto` takes it, and that such a run keeps its precision and repeats."""

import numpy as np
import pytest
import torch
from tiny import numbers_of, read_matrix

import endoshot
from endoshot import Options
from endoshot.engine.backbones import densenet, find_backbone
from endoshot.engine.cli import main
from endoshot.engine.configure import auto
from endoshot.engine.configure.auto import choose_precision
from endoshot.kernels.dense import bf16_timing
from endoshot.kernels.dense.native import NativePrimitives

CPU, BACKBONE = torch.device("cpu"), find_backbone("densenet21")
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def processor(monkeypatch):
    """One with or without bf16 instructions, and made-up timings. Returns the list of its timings so far."""

    def pretend(instructions, lead):
        timings = []
        monkeypatch.setattr(auto, "has_bf16_instructions", lambda: instructions)
        monkeypatch.setattr(densenet, "bf16_lead", lambda primitives: timings.append(lead) or lead)
        return timings

    return pretend


@pytest.mark.parametrize(
    ("instructions", "lead", "asked", "backend", "taken", "said"),
    [
        (True, 1.6, "auto", "fused", "bf16", "Taking bf16: on this processor a layer is 1.60 times"),
        (True, 1.6, "auto", "compiled", "bf16", "Taking bf16"),
        (True, 1.05, "auto", "fused", "fp32", "Taking fp32"),
        (True, 1.6, "auto", "reference", "fp32", ""),
        (True, 1.6, "fp32", "fused", "fp32", ""),
        (True, 0.5, "bf16", "fused", "bf16", ""),
        (False, 1.6, "auto", "fused", "fp32", ""),
        (False, 1.6, "bf16", "fused", "bf16", "emulated"),
    ],
)
def test_auto_takes_bf16_where_it_is_native_and_faster(
    processor, instructions, lead, asked, backend, taken, said, heard
):
    processor(instructions, lead)
    assert choose_precision(asked, CPU, backend, BACKBONE) == taken
    assert len(heard) == bool(said) and said in "".join(heard)


def test_a_faulty_kernel_rules_bf16_out_and_only_a_pass_is_remembered(processor, monkeypatch, heard):
    timings = processor(True, 1.6)
    with monkeypatch.context() as faulty:
        faulty.setattr(NativePrimitives, "conv3x3_backward", lambda *arguments: None)
        assert choose_precision("auto", CPU, "fused", BACKBONE) == "fp32"
    assert "conv3x3_backward disagrees" in heard[0]
    assert [choose_precision("auto", CPU, "fused", BACKBONE) for _ in range(2)] == ["bf16"] * 2
    assert len(timings) == 2


def test_the_lead_is_the_best_fp32_time_over_the_best_bf16_time(monkeypatch):
    clock = [0.0]

    class Ticking:
        def __getattr__(self, name):
            def run(x, *rest):
                clock[0] += (3 if x.dtype == torch.float32 else 2) + 50 * (clock[0] == 0)

            return run

    monkeypatch.setattr(bf16_timing, "TIMED_SIZE", (1, 2, 2, 32))
    monkeypatch.setattr(bf16_timing.time, "thread_time", lambda: clock[0])
    assert bf16_timing.bf16_lead(Ticking()) == 1.5


@pytest.mark.parametrize(("first", "later"), [(1.6, 1.0), (1.0, 1.6)])
def test_a_run_keeps_its_precision_on_another_processor(
    tiny, tmp_path, processor, monkeypatch, capsys, first, later
):
    began = "bf16" if first > later else "fp32"
    processor(True, first)
    assert tiny.train(tmp_path / "grown", precision="auto", replicates=1).record.path["precision"] == began
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / "another cache"))
    processor(True, later)
    run = tiny.train(tmp_path / "grown", precision="auto")
    tiny.train(tmp_path / "whole", precision=began, concurrency=2)
    assert numbers_of(tmp_path / "grown") == numbers_of(tmp_path / "whole")

    capsys.readouterr()
    frames = sorted((tiny.folder / "images").glob("test*.png"))
    scores = endoshot.predict(run.folder, frames, replicate=0, options=Options(device="cpu")).mean
    assert f"back end fused, precision {began}" in capsys.readouterr().err
    np.testing.assert_allclose(scores, read_matrix(next(run.folder.glob("*/00/scores.csv"))), atol=2e-6)


def test_the_instruction_set_can_be_narrowed_and_is_recorded(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENDOSHOT_INSTRUCTIONS", "Portable")
    record = tiny.train(tmp_path / "run", precision="auto", replicates=1, epochs=1).record
    assert (record.hardware["instructions"], record.path["precision"]) == ("portable", "fp32")
    monkeypatch.setenv("ENDOSHOT_INSTRUCTIONS", "mmx")
    assert main(tiny.words(tmp_path / "other")) == 2
    assert "ENDOSHOT_INSTRUCTIONS is 'mmx'" in capsys.readouterr().err
