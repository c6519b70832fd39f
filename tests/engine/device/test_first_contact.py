"""A machine's first run: dry runs in real child processes, a GPU that cannot be used, a DALI that cannot start."""

import os
import subprocess
import sys
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import child_tasks
import psutil
import pytest
import torch
from pictures import needs_dali, save_pictures

import endoshot
from endoshot import InputError, Options
from endoshot.engine import doctor
from endoshot.engine.cli import main
from endoshot.engine.configure import auto, for_scoring, for_training
from endoshot.engine.device import driver, isolation
from endoshot.engine.device.child import in_child
from endoshot.engine.device.machine import Compute, find_device
from endoshot.engine.errors import FaultyPathError
from endoshot.engine.train import study
from endoshot.loaders.media import dali_decoder
from endoshot.loaders.store import open_store

FUSED = Compute(torch.device("cpu"), "fused", "fp32", 1)
PATIENT = 300


def test_a_child_sends_its_progress_and_results(heard):
    echo, process = in_child(partial(child_tasks.talk, {"size": [1, 2]}), PATIENT)
    assert echo == {"size": [1, 2]}
    assert heard == ["working", "Warning: a tile was dropped"]
    assert not psutil.pid_exists(process)


def test_a_crash_comes_with_its_signal_and_last_words():
    results = in_child(child_tasks.crash, PATIENT)
    assert next(results) == "before"
    with pytest.raises(FaultyPathError, match=r"crashed \(Abort.*an illegal memory access"):
        next(results)


def test_a_child_that_holds_the_interpreter_lock_is_stopped():
    results = in_child(child_tasks.hang, 3)
    process = next(results)
    with pytest.raises(FaultyPathError, match="no progress for 3 s"):
        next(results)
    assert not psutil.pid_exists(process)


def test_a_child_dies_with_a_parent_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(Path(child_tasks.__file__).parent)!r})\n"
        "import child_tasks; from endoshot.engine.device.child import in_child\n"
        f"for process in in_child(child_tasks.hang, {PATIENT}): print(process, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(PATIENT):
            if child.status() != psutil.STATUS_ZOMBIE:
                psutil.wait_procs([child], 0.1)
        assert child.status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setattr(isolation, "needs_child", lambda device: True)


def test_a_hang_falls_to_the_next_back_end(children, monkeypatch):
    monkeypatch.setenv(isolation.LIMIT_VARIABLE, "2")
    notes, before = [], psutil.Process().children()

    def attempt(backend):
        if backend == "fused":
            list(isolation.isolated(child_tasks.hang, FUSED))
        return backend

    assert auto.first_valid(auto.GPU_BACKENDS, attempt, InputError(), notes.append) == "compiled"
    assert notes == ["Not using the fused back end: its dry run made no progress for 2 s, and was stopped."]
    assert set(psutil.Process().children()) <= set(before)
    monkeypatch.setenv(isolation.LIMIT_VARIABLE, "soon")
    with pytest.raises(InputError, match="whole number"):
        auto.first_valid(auto.GPU_BACKENDS, attempt, InputError(), notes.append)


def test_a_card_in_exclusive_mode_is_tried_in_this_process(children, heard):
    results = isolation.isolated(partial(child_tasks.refuse_other_processes, parent=os.getpid()), FUSED)
    assert list(results) == ["here"]
    assert "one process at a time" in heard[0]


def test_a_child_out_of_memory_means_a_size_that_does_not_fit(children):
    def attempt(backend):
        return list(isolation.isolated(child_tasks.run_out_of_memory, FUSED))

    with pytest.raises(InputError, match="no room"):
        auto.first_valid(["fused"], attempt, InputError("no room"), print)


@pytest.fixture
def crashing_fused(children, tmp_path, monkeypatch):
    """In child processes, a kernel of the fused back end aborts."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "from child_tasks import abort; from endoshot import _native; _native.Dense = abort\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(auto, "tries_several", lambda device: True)
    monkeypatch.setattr(auto, "GPU_BACKENDS", ("fused", "reference"))


def test_a_run_outlives_a_crashing_back_end_and_records_it(
    crashing_fused, tiny, tmp_path, no_report, monkeypatch, capsys
):
    def as_on_a_gpu(options, device, inputs, jobs, note):
        [variant], [pixels] = inputs.variants, inputs.pixels.values()
        return for_training.choose_on_gpu(options, device, [variant.shape], pixels.nbytes, jobs, note)

    monkeypatch.setattr(study, "_choose", as_on_a_gpu)
    with pytest.raises(
        FaultyPathError, match="the fused back end does not work on this GPU: its dry run crashed"
    ):
        tiny.train(tmp_path / "run", backend="fused", epochs=1)
    run = tiny.train(tmp_path / "run", epochs=1)
    assert run.record.path["backend"] == "reference"
    assert run.finished("phrases-zscore") == [0, 1]
    [notice] = run.record.notices
    assert notice.startswith("Not using the fused back end: its dry run crashed (Abort")
    shown = capsys.readouterr()
    assert notice in shown.err
    assert "reference with 2 lanes" in shown.err


def test_the_doctor_outlives_a_crashing_back_end_and_times_the_others(crashing_fused, monkeypatch, capsys):
    monkeypatch.setattr(
        doctor, "SMALL", endoshot.Settings(backbone="densenet21", image_size=32, batch_size=4)
    )
    assert main(["doctor", "--device", "cpu", "--decoder", "pillow"]) == 1
    shown = capsys.readouterr().out
    assert "fused: Adam: ok" in shown
    assert "fused: its dry run crashed" in shown
    assert "1 checks failed" in shown
    assert [line.split()[0] for line in shown.splitlines() if " with 1, " in line] == ["reference"]


def test_scoring_is_tried_once(tiny, tmp_path, no_report, monkeypatch, capsys):
    run = tiny.train(tmp_path / "run", replicates=1, epochs=1)
    monkeypatch.setattr(for_scoring, "needs_self_check", lambda compute: True)
    for needs_child in (True, False):
        monkeypatch.setattr(isolation, "needs_child", lambda device, answer=needs_child: answer)
        endoshot.predict(run.folder, [tiny.folder / "images" / "test00.png"], options=Options(device="cpu"))
        assert ("checking each against its reference" in capsys.readouterr().err) == needs_child


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with a card that torch does not find. Call it with what nvidia-smi answers."""
    card = tmp_path / "pci" / "0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.setattr(driver, "PCI_DEVICES", card.parent)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def fail():
        raise RuntimeError("Error 802: system not yet initialized")

    def answer(text, status=0, cuda="13.0", loaded=True):
        monkeypatch.setattr(driver, "QUERY", ("sh", "-c", f"echo '{text}'; exit {status}"))
        monkeypatch.setattr(driver, "LOADED_DRIVER", tmp_path if loaded else tmp_path / "absent")
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setattr(torch.cuda, "init", fail)
    return answer


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (["NVIDIA A100, 535.104.05"], "driver 535.104.05, and this torch (CUDA 13.0) needs 580"),
        (["NVIDIA A100, 580.65.06", 0, None], "built without CUDA"),
        (["NVIDIA A100, 580.65.06"], "Error 802"),
        (["Failed to initialize NVML: Driver/library version mismatch", 18], "version mismatch"),
        (["NVIDIA-SMI has failed", 9, "13.0", False], "driver is not loaded"),
    ],
)
def test_an_unusable_gpu_gets_its_cause_unless_it_is_not_wanted(machine, monkeypatch, answer, cause):
    machine(*answer)
    notes = []
    assert find_device("auto", notes.append).type == "cpu"
    assert cause in notes.pop()
    assert cause in doctor.describe()["notice"]
    with pytest.raises(InputError) as refusal:
        find_device("cuda")
    assert cause in str(refusal.value)
    find_device("cpu", notes.append)
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        find_device("auto", notes.append)
    assert notes == []


def test_a_withheld_or_absent_gpu_gets_no_notice(machine, monkeypatch, tmp_path):
    machine("No devices were found", 6)
    assert driver.gpu_problem() is None
    machine("NVIDIA-SMI has failed", 9, loaded=False)
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path / "absent")
    assert driver.gpu_problem() is None


def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch):
    def ones(*size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    facts = {"is_available": True, "device_count": 1, "get_device_name": "Tesla V100"}
    for name, fact in (facts | {"get_device_capability": (7, 0), "get_arch_list": ["sm_75"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, fact=fact: fact)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(InputError, match="Tesla V100 is sm_70, and this torch has code only for sm_75"):
        find_device("cuda")


def break_dali(monkeypatch):
    def define(size, gpu, crop):
        raise RuntimeError("nvJPEG error 7")

    monkeypatch.setattr(dali_decoder, "define_pipeline", define)


@needs_dali
def test_a_run_records_an_unusable_gpu_and_the_decoder_that_it_used(
    machine, tiny, tmp_path, no_report, monkeypatch, capsys
):
    machine("NVIDIA A100, 535.104.05")
    break_dali(monkeypatch)
    with pytest.raises(InputError, match="--decoder pillow"):
        tiny.train(tmp_path / "run", decoder="dali")
    run = tiny.train(tmp_path / "run", decoder="auto", device="auto", replicates=1, epochs=1)
    gpu, dali = run.record.notices
    assert "needs 580" in gpu
    assert dali == "Decoding with Pillow, as DALI cannot start: nvJPEG error 7"
    assert run.record.path["decoder"] == "pillow"
    assert dali in capsys.readouterr().err

    run.record.path["decoder"] = "dali"
    run.save()
    images = [tiny.folder / "images" / "test00.png"]
    assert len(endoshot.predict(run.folder, images).mean) == 1
    shown = capsys.readouterr().err
    assert dali in shown
    assert "decoder pillow" in shown
    with pytest.raises(InputError, match="--decoder pillow"):
        endoshot.predict(run.folder, images, options=Options(decoder="dali"))


@needs_dali
def test_a_store_is_built_without_a_gpu_pipeline_that_cannot_start(tmp_path, cache):
    said = []
    assert not open_store(save_pictures(tmp_path, 1), 16, "auto", 999, said.append).unreadable
    assert any("DALI cannot start" in line for line in said)
    [store] = cache.glob("frames/*/store.bin")
    assert "-pillow-" in store.parent.name


@needs_dali
def test_dalis_gpu_memory_is_released_once_its_pipeline_is_gone(tmp_path, monkeypatch):
    from nvidia import dali

    define, pipelines, alive = dali_decoder.define_pipeline, weakref.WeakSet(), []

    def on_the_cpu(size, gpu, crop):
        pipelines.add(pipeline := define(size, None, crop))
        return pipeline

    monkeypatch.setattr(dali_decoder, "define_pipeline", on_the_cpu)
    monkeypatch.setattr(dali.backend, "ReleaseUnusedMemory", lambda: alive.append(len(pipelines)))
    open_store(save_pictures(tmp_path, 2), 16, "dali", 0, print)
    assert alive == [0]
