import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tiny import contents, numbers_of, read_csv

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.lanes.lane import Lane
from endoshot.engine.run.tensor_files import read_tensors

pytestmark = pytest.mark.usefixtures("no_report")
KILLED = str(Path(__file__).parents[2] / "killed.py")
WORDS = ("--epochs", 3, "--augment", "crop", "--checkpoint-every", 0, "--concurrency", 2)
STEPS_AN_EPOCH = 5
# A run takes 30 steps, and writes the store, 3 files that describe it, 12 for each replicate and the results.
LAST = {"step": 30, "write": 29, "renamed": 29}
chance = random.Random(7)
MOMENTS = [
    (kind, count)
    for kind, n in (("step", 6), ("write", 9), ("renamed", 5))
    for count in chance.sample(range(1, LAST[kind] + 1), n)
]
QUICK = [("step", 23), ("write", 1), ("write", 2), ("write", 12)]


def losses_of(out):
    return [[list(row.values())[:-1] for row in read_csv(path)] for path in sorted(out.rglob("history.csv"))]


def assert_rerun_completes(tiny, out, monkeypatch, words=WORDS, replicates=2):
    """It takes exactly the steps that no checkpoint covers, and ends as an undisturbed run does."""
    behind = {path.parent: int(read_tensors(path)[0]["step"]) for path in out.rglob("checkpoint.*")}
    behind |= {path.parent: 3 * STEPS_AN_EPOCH for path in out.rglob("outcome.json")}
    steps, learn = [], Lane._learn_batch
    with monkeypatch.context() as patch:
        patch.setattr(Lane, "_learn_batch", lambda lane: (steps.append(1), learn(lane)))
        assert main(tiny.words(out, *words)) == 0
    assert len(steps) == replicates * 3 * STEPS_AN_EPOCH - sum(behind.values())
    calm = out.with_name("calm")
    assert main(tiny.words(calm, *words)) == 0
    assert len(numbers_of(calm)) == replicates + 1
    assert numbers_of(out) == numbers_of(calm)
    assert contents(out, "weights.*") == contents(calm, "weights.*")
    assert losses_of(out) == losses_of(calm)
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
    assert f"/{name}'. What was saved is kept. To resume:\n  endoshot train" in capsys.readouterr().err
    assert_rerun_completes(tiny, tmp_path / "run", monkeypatch)


def test_a_write_that_the_system_refuses_names_its_file(tiny, tmp_path):
    program = (
        "import resource, sys; from endoshot.engine import cli; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)); sys.exit(cli.main(sys.argv[1:]))"
    )
    process = tiny.start(tmp_path / "run", *WORDS, "--replicates", 1, launcher=("-c", program))
    _, error = process.communicate(timeout=300)
    assert process.returncode == 1
    assert f"File too large: '{tmp_path}/run/phrases-zscore/00/checkpoint.safetensors'" in error


def signalled(monkeypatch, method, count, stop=signal.SIGTERM):
    """The process gets the signal during the `count`th call of a lane's method."""
    calls, call = itertools.count(1), getattr(Lane, method)

    def counting(lane):
        call(lane)
        if next(calls) == count:
            os.kill(os.getpid(), stop)
            time.sleep(0.3)  # for the main thread to hear of it

    monkeypatch.setattr(Lane, method, counting)


@pytest.mark.parametrize(
    ("method", "count", "backend", "kept"),
    [
        ("_learn_batch", 2, "fused", (0, 2)),
        ("_learn_batch", 8, "reference", (1, 3)),
        ("_score_batch", 3, "fused", (1, 5)),  # while the second epoch is validated
        ("_score_batch", 10, "fused", (3, 0)),  # while the test frames are scored
    ],
)
def test_sigterm_saves_every_step_taken(tiny, tmp_path, monkeypatch, capsys, method, count, backend, kept):
    out, words = (
        tmp_path / "run",
        ("--epochs", 3, "--augment", "crop", "--replicates", 1, "--backend", backend),
    )
    with monkeypatch.context() as patch:
        signalled(patch, method, count)
        assert main(tiny.words(out, *words)) == 128 + signal.SIGTERM
    [left] = endoshot.status(out)
    assert (left.state, left.epoch, left.kept) == ("left", kept[0], kept)
    assert assert_rerun_completes(tiny, out, monkeypatch, words, 1) == kept[0] * STEPS_AN_EPOCH + kept[1]


def test_ctrl_c_in_a_python_call_saves_all_lanes(tiny, tmp_path, monkeypatch, request):
    out, handler = tmp_path / "run", signal.default_int_handler
    before = signal.signal(signal.SIGINT, handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signalled(patch, "_learn_batch", 7, signal.SIGINT)
        tiny.train(out, epochs=3, augment="crop", concurrency=2, replicates=3)
    assert signal.getsignal(signal.SIGINT) is handler
    assert [any(one.kept) for one in endoshot.status(out)] == [True, True, False]
    assert assert_rerun_completes(tiny, out, monkeypatch, (*WORDS, "--replicates", 3), 3) >= 7


def test_a_kill_within_an_epoch_loses_only_the_allowance(tiny, tmp_path, monkeypatch, capsys):
    out, words = tmp_path / "run", (*WORDS, "--replicates", 1, "--checkpoint-every", 1e-9)
    process = tiny.start(out, *words, launcher=(KILLED, "step", "10"))
    process.communicate(timeout=300)
    # The writing thread may be one checkpoint behind.
    assert 8 <= assert_rerun_completes(tiny, out, monkeypatch, words, 1) <= 9


def test_status_shows_what_a_resume_would_keep(tiny, tmp_path, capsys):
    process = tiny.start(tmp_path / "run", "--epochs", 3, "--replicates", 1, launcher=(KILLED, "step", "14"))
    process.communicate(timeout=300)
    assert read_csv(tmp_path / "run/phrases-zscore/00/history.csv")
    assert [(one.epoch, one.kept) for one in endoshot.status(tmp_path / "run")] == [(0, (0, 0))]
    # Nothing is kept, so other settings are welcome.
    assert list(tiny.train(tmp_path / "run", batch_size=4, normalize="raw").record.variants) == [
        "phrases-raw"
    ]
    assert not (tmp_path / "run/phrases-zscore").exists()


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


@pytest.mark.slow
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
    assert assert_rerun_completes(tiny, out, monkeypatch, words, replicates=4) == 60
    assert contents(out, "*.safetensors") == before


def test_a_rank_takes_over_from_one_that_dies(tiny, tmp_path, monkeypatch, capsys):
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
        assert "Waiting for other processes that are training phrases-zscore/01" in capsys.readouterr().err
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
    assert assert_rerun_completes(tiny, tmp_path / "run", monkeypatch, words, replicates=3) == 45


@pytest.mark.slow
def test_ranks_that_restart_on_an_untrained_folder_share_it(tiny, tmp_path, monkeypatch):
    out, words = tmp_path / "run", (*WORDS, "--replicates", 3, "--concurrency", 1)
    tiny.start(out, *words, "--batch-size", 4, launcher=(KILLED, "step", "2")).communicate(timeout=300)
    processes = [tiny.start(out, *words) for _ in range(4)]
    errors = [process.communicate(timeout=400)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, errors
    assert assert_rerun_completes(tiny, out, monkeypatch, words, replicates=3) == 45


@pytest.mark.slow
def test_host_memory_is_flat_over_replicates(tiny, tmp_path):
    program = (
        "import resource, sys; from endoshot.engine import cli; from endoshot.engine.report import page; "
        "page.write_page = lambda *_: None; "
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
