import csv
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import bench_candidates as toy
import pytest
import torch

from endoshot.bench import heads, kernels, loader, report, scale, train
from endoshot.bench.cases import heads_peers, train_lanes, train_peers
from endoshot.bench.cases.pictures import SMALL, write_pictures
from endoshot.bench.cases.train_task import expect, frame_operations
from endoshot.bench.setup import Setup
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.output import format_results, table_rows, verdict, write_csv, write_plot
from endoshot.bench.timing.results import Candidate, Measurement, Results, Target, WrongResultError, within
from endoshot.engine.cli import main
from endoshot.engine.device.machine import Compute
from endoshot.engine.run.replicate import ReplicateFolder

QUICK = Setup(quick=True, device="cpu", precision="fp32")
MIB = 2**20


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr("endoshot.bench.timing.ceiling.usable_cores", lambda: 1)
    monkeypatch.setenv("PYTHONPATH", str(Path(toy.__file__).parent), prepend=":")


@pytest.fixture(scope="module")
def expected():
    return expect(QUICK)


def once(prepared):
    """Each measurement, after one repetition in this process."""
    found = []
    for offered in prepared:
        for measurement in offered:
            measurement.repeat()
            found.append(measurement)
    return found


def timed(case, candidate, *seconds, **facts):
    return Measurement(case, candidate=candidate, seconds=list(seconds), **facts)


def test_candidates_take_turns_in_their_own_processes_and_outlive_failures(tmp_path):
    log = tmp_path / "log"
    prepare = {"a": partial(toy.logging, log, "a"), "wrong": toy.wrong, "dying": toy.dying}
    prepare["b"] = partial(toy.logging, log, "b")
    with Harness(Setup(), 3, 0) as harness:
        a, wrong, dying, b = harness.race("case", [Candidate(*entry) for entry in prepare.items()])
    names, processes = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert "".join(names) == "abbaab" and len(set(processes)) == 2
    assert len(a.seconds) == len(b.seconds) == 3
    assert "the answer is off by 0.5" in wrong.failure and not wrong.seconds
    assert "status 3" in dying.failure


def test_another_precision_is_named_and_has_a_process_of_its_own(tmp_path):
    candidate = Candidate("a", partial(toy.logging, tmp_path / "log", "a"))
    with Harness(Setup(), 1, 0) as harness:
        found = harness.race("case", [candidate, candidate._replace(precision="bf16")])
    assert [(m.candidate, m.precision) for m in found] == [("a", ""), ("a, bf16", "bf16")]
    assert len(set((tmp_path / "log").read_text().splitlines())) == 2


def test_peak_memory_is_that_of_the_timed_work():
    with Harness(Setup(), 1, 0) as harness:
        checking, working = harness.race(
            "case",
            [
                Candidate("checking", partial(toy.filling, 200 * MIB, 1)),
                Candidate("working", partial(toy.filling, 1, 100 * MIB)),
            ],
        )
    assert 90 * MIB < working.host_peak - checking.host_peak < 110 * MIB


def test_a_nan_is_a_wrong_result():
    with pytest.raises(WrongResultError):
        within("x", math.nan, 1)


def test_table_csv_and_plot(tmp_path):
    step = {"unit": "frames", "work": 16, "operations": 100}
    found = [
        timed("step", "ours", 1, 2, 4, **step, gpu_peak=5 * 2**30, store_bytes=2**30, lanes=2),
        timed("epochs", "ours", 10, unit="frames", work=64, against="step"),
        timed("step", "slow", 16, **step, peer=True),
        timed("step", "fast", 5, **step, peer=True),
        Measurement("step", candidate="broken", peer=True, failure="no compiler"),
    ]
    targets = [Target("high", 2.5, ">=", 2), Target("low", 0.6, "<=", 0.5), Target("absent", None, ">=", 1)]
    results = Results(found, targets)
    rows = table_rows(found, {"fp32": 200, "copy": 1}, {"precision": "fp32", "cores": 2})
    write_csv(tmp_path / "a.csv", rows)
    ours, epochs, _, _, broken = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    columns = (
        "median",
        "low",
        "high",
        "ratio_to_fastest_peer",
        "share_of_ceiling",
        "gpu_gib_per_lane",
        "cores",
    )
    assert [float(ours[column]) for column in columns] == [8, 4, 16, 2.5, 0.25, 2, 2]
    assert float(epochs["ratio_to_fastest_peer"]) == 2
    assert (broken["median"], broken["failure"]) == ("", "no compiler")
    text = " ".join(format_results(rows, results, judged=True).split())
    for line in ("met high", "MISSED low", "not measured absent", "FAILED step, broken: no compiler"):
        assert line in text
    assert "MISSED" not in format_results(rows, results, judged=False)
    write_plot(tmp_path / "a", found, "title")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [*kernels.SMALL, *kernels.NAMES])
def test_each_kernel_and_its_peers_agree_with_the_reference(name, precision):
    setup = Setup(quick=True, device="cpu", image_size=64, precision=precision)
    for candidate in ("endoshot", "eager", *["scikit-learn"] * (name in kernels.METRICS)):
        [m] = once(kernels._prepare(candidate, setup, name, name, kernels.sizes(name, setup)[0]))
        assert m.checked <= 1 and m.bytes


def test_a_wrong_kernel_is_not_timed():
    job = kernels.SMALL["ranking"](Compute(torch.device("cpu"), "fused", "fp32", 1), 8, 5)
    with pytest.raises(WrongResultError):
        kernels.measure("ranking", job, lambda: [1.01 * t for t in job.ours()], graphed=False)


@pytest.mark.parametrize("name", ["usual", "eager"])
def test_peers_take_the_reference_step(name, expected, tmp_path):
    step, *_ = once(train_peers.peer(name, QUICK, expected, write_pictures(tmp_path, ".jpg", SMALL)))
    assert step.checked <= 1 and step.operations / step.work == expected.training


def test_a_peer_with_another_loss_is_not_timed(expected, monkeypatch):
    monkeypatch.setattr(train_peers, "ranking_loss_reference", lambda scores, *_: scores.mean())
    with pytest.raises(WrongResultError):
        once(train_peers.peer("eager", QUICK, expected, []))


def test_an_epoch_validates_and_saves(expected, tmp_path):
    files = ReplicateFolder(tmp_path / "fp32" / "phrases-zscore" / "00")
    for offered in train_lanes.one_lane("fused", QUICK, expected, tmp_path):
        repeat = {m.case: m.repeat for m in offered}
        for case in ("epochs", "step", "evaluation", "epochs"):
            repeat[case]()
    assert [epoch.epoch for epoch in files.history()] == [1, 2] and files.checkpoint.exists()


def test_the_sweep_counts_the_frames_of_all_lanes(expected):
    found = once(train_lanes.sweep(QUICK, expected, [1, 2], 1))
    assert [(f.case, f.candidate, f.work) for f in found] == [
        ("step", "fused, 1 lane x 1 core", 4),
        ("step", "fused, 2 lanes x 1 core", 8),
        ("evaluation", "fused, 2 lanes x 1 core", 8),
    ]


def test_operations_of_densenet121():
    assert frame_operations(Setup().settings())[0] == pytest.approx(15.4e9, rel=0.01)


def test_train_targets_take_the_faster_peer_and_the_larger_peak():
    found = [
        timed("step", "fused", 1, host_peak=10),
        timed("epochs", "fused", 2, host_peak=12),
        timed("step", "eager", 4, host_peak=30),
        timed("step", "torch.compile", 3),
    ]
    assert [target.value for target in train._cpu_targets(found)[:4]] == pytest.approx([3, 1.5, None, 0.4])


def test_gpu_targets_take_the_best_number_of_lanes():
    found = [
        timed("step", "fused", 4),
        timed("step", "fused, 4 lanes", 2, work=4, lanes=4, gpu_peak=2**32),
        timed("step", "eager", 20, peer=True),
    ]
    assert [target.value for target in train._gpu_targets(found)] == pytest.approx([40, 2, None, 1])


@pytest.mark.parametrize(("instructions", "goal"), [(True, 2), (False, 3.2)])
def test_the_lead_is_over_the_fastest_peer_at_any_precision(instructions, goal, monkeypatch, tmp_path):
    monkeypatch.setattr(train, "has_bf16_instructions", lambda: instructions)
    found = [
        timed("step", "fused", 2),
        timed("step", "fused, 2 lanes", 1),
        timed("step", "fused, bf16", 0.5, precision="bf16"),
        timed("step", "eager", 8, peer=True),
        timed("step", "eager, bf16", 3, peer=True, precision="bf16"),
    ]
    *_, step, evaluation = train._cpu_targets(found)
    assert (step.value, step.goal, evaluation.value) == (3, goal, None)
    write_csv(tmp_path / "a.csv", table_rows(found, {}, {"precision": "fp32"}))
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    columns = "precision", "ratio_to_fastest_peer", "ratio_at_equal_precision"
    assert [rows[0][column] for column in columns] == ["fp32", "1.5", "4.0"]
    assert [rows[2][column] for column in columns] == ["bf16", "6.0", "6.0"]


def test_each_precision_has_its_own_ceiling():
    found = [timed("step", "", 1, operations=50, precision=p) for p in ("", "bf16")]
    rows = table_rows(found, {"fp32": 100, "bf16": 400, "copy": 1}, {"precision": "fp32"})
    assert [row["share_of_ceiling"] for row in rows] == [0.5, 0.125]


@pytest.mark.parametrize(("power", "met"), [(1, True), (2, False)])
def test_growth_tells_linear_from_quadratic(power, met):
    found = [timed("table", "", n**power, work=n, host_peak=1000 + n**power) for n in scale.MULTIPLES]
    assert [verdict(target, True).startswith("met") for target in scale.growth("table", found)] == [met, met]


@pytest.mark.parametrize("prepare", [scale._table, scale._scoring, scale._store])
def test_scale_cases_pass_their_checks(prepare, tmp_path):
    write_pictures(tmp_path, ".jpg", SMALL)
    [m] = once(prepare(QUICK, tmp_path, 100))
    assert m.work == 100 and m.checked <= 1


def test_loader_goes_on_without_dali(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "choose_decoder", lambda _: "pillow")
    results = loader.run(replace(QUICK, only=("dali", "pillow")), tmp_path)
    assert [(f.candidate, len(f.seconds)) for f in results.measurements] == [("pillow", 2)] * 2
    assert "DALI is not installed" in results.notes[-1]


def test_the_command_writes_table_csv_and_plot(tmp_path, capsys):
    assert (
        main(["bench", "scale", "--quick", "--only", "table", "--device", "cpu", "--out", str(tmp_path)]) == 0
    )
    assert "10,000 rows" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {
        f"scale.{kind}" for kind in ("txt", "csv", "png", "pdf")
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "did you mean 'train'"),
        (["kernels", "--only", "adma"], "did you mean 'adam'"),
        (["--rounds", "0"], "--rounds"),
        (["--concurrency", "2,99"], "--concurrency"),
        (["--image-size", "0"], "--image-size"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(words, message, tmp_path, capsys):
    assert main(["bench", *words, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["train.csv", "traffic.md"])
def test_a_user_s_file_of_a_benchmark_s_name_is_kept(tmp_path, capsys, name):
    (mine := tmp_path / name).write_text("mine")
    assert main(["bench", mine.stem, "--quick", "--out", str(tmp_path)]) == 2
    assert "is no benchmark's" in capsys.readouterr().err and mine.read_text() == "mine"


def test_only_runs_no_other_benchmark_and_writes_no_empty_table(tmp_path, capsys):
    words = ["bench", "heads", "kernels", "--quick", "--device", "cpu", "--out", str(tmp_path)]
    assert main([*words, "--only", "adam,scikit-learn"]) == 2
    assert "leaves kernels nothing to measure" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_benchmark_runs(device, tmp_path):
    assert main(["bench", "--quick", "--trace", "--device", device, "--out", str(tmp_path)]) == 0
    assert (tmp_path / "traffic.md").exists() and (tmp_path / "traces" / "step-fused.json.gz").exists()


@pytest.mark.parametrize("head", heads.CASES)
def test_every_candidate_on_stored_features_does_the_references_work(head, monkeypatch):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda mode: None)  # it would outlast the test
    task = heads_peers.HeadTask(head, 32, 4, 3)
    found = once(heads._fused(QUICK, task, 2)) + once(heads_peers.vmapped(QUICK, task, [3]))
    found += once(heads_peers.loops(QUICK, task, 1)) if head == "mlp" else []
    assert [m.work for m in found[:2]] == [6, 9]
    assert all(m.checked < 0.1 for m in found)
    with pytest.raises(WrongResultError):
        task.check(1.01 * torch.tensor(heads_peers.Stock(task, torch.device("cpu"), None).epoch()))


def test_the_reports_benchmark_scores_every_replicate(tmp_path, no_report):
    words = list(map(str, report._replicates(tmp_path, 80, 3)))
    assert [m.case for m in once(report._timed("replicates", tmp_path, words))] == ["replicates"]
    with (tmp_path / "run/results.csv").open() as file:
        areas = [float(row["value"]) for row in csv.DictReader(file) if row["metric"] == "auroc"]
    assert len(areas) == 6 * 3 * 5 and min(areas) > 0.5
