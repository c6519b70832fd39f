import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tiny import contents, numbers_of

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.run.tensor_files import read_tensors

pytestmark = pytest.mark.usefixtures("no_report")
KILLED = str(Path(__file__).parents[2] / "killed.py")
WORDS = ("--epochs", 3, "--augment", "crop", "--checkpoint-every", 0, "--concurrency", 2)
STEPS_AN_EPOCH = 5
# A run takes 30 steps, and writes the store, 3 files that describe it, 9 for each replicate and the results.
LAST = {"step": 30, "write": 23, "renamed": 23}
chance = random.Random(7)
MOMENTS = [
    (kind, count)
    for kind, n in (("step", 6), ("write", 9), ("renamed", 5))
    for count in chance.sample(range(1, LAST[kind] + 1), n)
]
QUICK = [("step", 23), ("write", 1), ("write", 12)]


def assert_rerun_completes(tiny, out, monkeypatch, words=WORDS, replicates=2):
    """It takes exactly the steps that no checkpoint covers, and ends as an undisturbed run does."""
    behind = {
        path.parent: len(json.loads(read_tensors(path)[1]["history"])) for path in out.rglob("checkpoint.*")
    }
    behind |= {path.parent: 3 for path in out.rglob("outcome.json")}
    steps, learn = [], Lane._learn_batch
    with monkeypatch.context() as patch:
        patch.setattr(Lane, "_learn_batch", lambda lane: (steps.append(1), learn(lane)))
        assert main(tiny.words(out, *words)) == 0
    assert len(steps) == (replicates * 3 - sum(behind.values())) * STEPS_AN_EPOCH
    calm = out.with_name("calm")
    assert main(tiny.words(calm, *words)) == 0
    assert len(numbers_of(calm)) == replicates + 1
    assert numbers_of(out) == numbers_of(calm)
    assert not [*out.rglob(".partial*"), *out.rglob("checkpoint*")]
    return sum(behind.values())


@pytest.mark.parametrize(
    ("kind", "count"),
    QUICK + [pytest.param(*m, marks=pytest.mark.slow, id=f"seeded-{m[0]}-{m[1]}") for m in MOMENTS],
)
def test_a_killed_run_goes_on_from_its_last_checkpoint(tiny, tmp_path, cache, monkeypatch, kind, count):
    process = tiny.start(tmp_path / "run", *WORDS, launcher=(KILLED, kind, str(count)))
    _, error = process.communicate(timeout=300)
    assert process.returncode == -signal.SIGKILL, error
    behind = assert_rerun_completes(tiny, tmp_path / "run", monkeypatch)
    assert behind or (kind, count) != ("write", 12)
    assert not list(cache.rglob(".partial*"))


@pytest.mark.parametrize(
    "name", ["store.bin", "run.json", "checkpoint.safetensors", "scores.csv", "results.csv"]
)
def test_a_full_disk_stops_the_run_and_loses_nothing(tiny, tmp_path, monkeypatch, capsys, name):
    rename = Path.replace

    def full(partial, target):
        if target.name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        assert main(tiny.words(tmp_path / "run", *WORDS)) == 1
    assert (
        "No space left on device. What was saved is kept. To resume:\n  endoshot train"
        in capsys.readouterr().err
    )
    assert_rerun_completes(tiny, tmp_path / "run", monkeypatch)


def wait_for(path, process):
    deadline = time.monotonic() + 200
    while not path.exists():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_prints_how_to_resume(tiny, tmp_path, stop):
    out = tmp_path / "run"
    process = tiny.start(out, *WORDS, "--epochs", 10_000, "--concurrency", 1)
    try:
        wait_for(out / "phrases-zscore/00/checkpoint.safetensors", process)
        assert [one.state for one in endoshot.status(out)] == ["running", "left"]
        process.send_signal(stop)
        _, error = process.communicate(timeout=100)
    finally:
        process.kill()
    assert process.returncode == 128 + stop
    assert f"To resume:\n  endoshot train {tiny.frames}" in error
    assert "Traceback" not in error
    assert [one.state for one in endoshot.status(out)] == ["left", "left"]


def test_two_ranks_under_torchrun_equal_one_process(tiny, tmp_path, monkeypatch):
    out, words = tmp_path / "run", (*WORDS, "--replicates", 4)
    # One machine on loopback; port 0 lets the system choose a free one.
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "endoshot"]
    process = tiny.start(out, *words, launcher=launcher)
    printed, error = process.communicate(timeout=400)
    assert process.returncode == 0, error
    assert printed.count("4 of 4 replicates") == 1
    assert (out / "report.html").exists()
    before = contents(out, "*.safetensors")
    assert assert_rerun_completes(tiny, out, monkeypatch, words, replicates=4) == 12
    assert contents(out, "*.safetensors") == before


def test_a_rank_takes_over_from_one_that_dies(tiny, tmp_path, monkeypatch):
    out = tmp_path / "run"
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    words = (*WORDS, "--epochs", 12)
    doomed = tiny.start(out, *words, env=os.environ | slurm | {"SLURM_PROCID": "1"})
    try:
        wait_for(out / "phrases-zscore/01/checkpoint.safetensors", doomed)
        doomed.send_signal(signal.SIGSTOP)  # it keeps its lock, so rank 0 has to wait for it
        assert [one.state for one in endoshot.status(out)] == ["left", "running"]
        for name, value in (slurm | {"SLURM_PROCID": "0"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(
            "endoshot.engine.train.pool.time", type("Clock", (), {"sleep": lambda _: doomed.kill()})
        )
        tiny.train(out, epochs=12, augment="crop")
        assert doomed.wait(timeout=100) == -signal.SIGKILL
    finally:
        doomed.kill()
    tiny.train(tmp_path / "calm", epochs=12, augment="crop")
    assert numbers_of(out) == numbers_of(tmp_path / "calm")


def test_two_runs_started_on_one_folder_share_it(tiny, tmp_path, monkeypatch):
    words = (*WORDS, "--replicates", 3, "--concurrency", 1)
    processes = [tiny.start(tmp_path / "run", *words) for _ in range(2)]
    errors = [process.communicate(timeout=400)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    assert "".join(errors).count("Decoding") == 1
    assert assert_rerun_completes(tiny, tmp_path / "run", monkeypatch, words, replicates=3) == 9


@pytest.mark.slow
def test_host_memory_is_flat_over_replicates(tiny, tmp_path):
    program = (
        "import resource, sys; from endoshot.engine import cli, report; report.write_report = id; "
        "cli.main(sys.argv[1:]); print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    peaks = []
    for replicates in (10, 60):
        words = tiny.words(tmp_path / str(replicates), *WORDS, "--replicates", replicates)
        output = subprocess.run(
            [sys.executable, "-c", program, *words], capture_output=True, text=True
        ).stdout
        peaks.append(int(output.split()[-1]))
    assert peaks[1] < 1.15 * peaks[0]
