"""What would let test frames into training is refused or left out."""

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from pictures import needs_av, save_video
from PIL import Image
from tiny import numbers_of, read_csv, write_csv

import endoshot
from endoshot import InputError
from endoshot.engine.cli import main
from endoshot.engine.plan import stores
from endoshot.engine.report.caveats import find_warnings
from endoshot.engine.report.data import gather, measurer_for_report
from endoshot.engine.report.method_notes import basis
from endoshot.engine.run.folder import REPEATS, _read_table
from endoshot.engine.run.trained_on import read_trained_on, videos_among
from endoshot.engine.train.pool import Pool
from endoshot.loaders.media.video import read_pictures
from endoshot.loaders.tables.classes import Classes, read_classes
from endoshot.loaders.tables.frames import read_frames
from endoshot.loaders.tables.patients import by_patient, shared_videos

pytestmark = pytest.mark.usefixtures("no_report")
VARIANT = "phrases-zscore"


@pytest.fixture
def features(tiny):
    np.save(tiny.folder / "f.npy", np.random.default_rng(0).normal(size=(81, 8)))
    return tiny.folder / "f.npy"


def format_of(run):
    return json.loads((run.folder / "run.json").read_text())["format"]


def test_a_video_in_two_splits_needs_the_option(tiny, features, tmp_path, capsys):
    tiny.edit(lambda rows: (rows[10].update(video="video01"), rows[-1].update(video="VID1")))
    words = tiny.words(tmp_path / "run", "--backbone", features)
    check = ["check", str(tiny.frames), "--classes", str(tiny.classes)]
    for command in (check, words):
        assert main(command) == 2
        assert "more than one split: train in row 12 and test in row 82" in capsys.readouterr().err
        assert not (tmp_path / "run").exists()
        assert main([*command, "--allow-shared-videos"]) == 0
    run = endoshot.open_run(tmp_path / "run")
    assert run.record.shared_videos and format_of(run) == 3
    assert tiny.train(run.folder, backbone=features, replicates=3).finished(VARIANT) == [0, 1, 2]


@pytest.mark.parametrize("folds", [0, 2])
def test_a_video_file_in_two_splits_needs_it_under_any_names(tiny, features, tmp_path, folds):
    tiny.edit(
        lambda rows: [
            row.update(path="a.mp4", frame=i, video=f"v{i % 5}" if folds else row["split"])
            for i, row in enumerate(rows)
        ]
    )
    asked = {"backbone": features, "folds": folds, "batch_size": 2, "replicates": 1}
    with pytest.raises(InputError, match=r"video a\.mp4 lies in more than one split"):
        tiny.train(tmp_path / "run", **asked)
    assert tiny.train(tmp_path / "run", allow_shared_videos=True, **asked).record.shared_videos


def test_a_video_file_without_a_name_is_the_video_that_its_file_name_spells(tiny, features, tmp_path):
    tiny.edit(lambda rows: [row.update(frame="") for row in rows] and rows[10].update(video="VID7"))
    for row, folder in ((0, "case1"), (-1, "case2")):
        tiny.edit(lambda rows: rows[row].update(path=f"{folder}/video.mp4", frame=0, video=""))  # noqa: B023
    tiny.train(tmp_path / "apart", backbone=features, replicates=1)
    tiny.edit(lambda rows: rows[-1].update(path="clips\\video07.mp4"))
    with pytest.raises(
        InputError, match="video VID7 lies in more than one split: train in row 12 and test in row 82"
    ):
        tiny.train(tmp_path / "run", backbone=features)
    table = read_frames(tiny.frames, Classes((), (), ()), as_written=True)
    assert videos_among(table, range(81), ["video7", "case3/video.mp4"]) == {"VID7": 10, "video7": 80}
    assert videos_among(table, range(80), ["other/video07.mp4", "case3/video.mp4"]) == {"VID7": 10}


@needs_av
def test_other_frames_of_a_video_s_copy_are_left_out_of_the_earlier_split(tiny, tmp_path):
    save_video(tiny.folder / "a.mp4", 4)
    shutil.copy(tiny.folder / "a.mp4", tiny.folder / "b.mp4")
    places = {10: ("a", 0), 11: ("a", 1), 80: ("b", 3)}
    tiny.edit(lambda rows: [row.update(frame="") for row in rows])
    tiny.edit(
        lambda rows: [rows[i].update(path=f"{n}.mp4", frame=at, video=n) for i, (n, at) in places.items()]
    )
    few = {"replicates": 1, "epochs": 1}
    assert tiny.train(tmp_path / "run", **few).record.variants[VARIANT].left_out[f"training {REPEATS}"] == 2

    tiny.edit(lambda rows: rows[80].update(path="a.mp4"))
    allowed = tiny.train(tmp_path / "allowed", allow_shared_videos=True, **few)
    assert f"training {REPEATS}" not in allowed.record.variants[VARIANT].left_out


def test_an_export_knows_the_other_frames_of_its_video_files(tiny, tmp_path):
    save_video(tiny.folder / "a.mp4", 4)
    rows, few = [row | {"frame": ""} for row in read_csv(tiny.frames)], {"replicates": 1, "epochs": 1}
    write_csv(tiny.frames, [*rows, rows[10] | {"path": "a.mp4", "frame": 0, "video": "a"}])
    endoshot.export(tiny.train(tmp_path / "first", **few).folder, init := tmp_path / "model.safetensors")
    write_csv(tiny.frames, [*rows, rows[-1] | {"path": "a.mp4", "frame": 3, "video": "b"}])
    with pytest.raises(InputError, match=r"other frames of the test video a\.mp4"):
        tiny.train(tmp_path / "leaky", init=init, **few)


def test_the_option_marks_no_run_that_does_not_need_it(tiny, features, tmp_path):
    run = tiny.train(tmp_path / "run", backbone=features, allow_shared_videos=True)
    assert not run.record.shared_videos and format_of(run) == 3


def test_folds_keep_the_spellings_of_a_video_together(tiny, features, tmp_path):
    names = ("seg8k_video0{}", "t50_VID0{}")
    tiny.edit(lambda rows: [row.update(video=names[i % 2].format(i % 5)) for i, row in enumerate(rows)])
    run = tiny.train(tmp_path / "run", backbone=features, folds=2, batch_size=2, replicates=1)
    videos = {row["path"]: row["video"][-1] for row in read_csv(tiny.frames)}
    first, second = (
        {videos[row["path"]] for row in read_csv(run.folder / f"fold-{k}/test-frames.csv")} for k in (0, 1)
    )
    assert not first & second and len(first | second) == 5


def test_a_patient_s_videos_stay_in_one_split_and_one_fold(tiny, features, tmp_path):
    def with_patients(name):
        tiny.edit(
            lambda rows: [
                row.update(video=f"{row['split']}{i % 6}", patient=name(i)) for i, row in enumerate(rows)
            ]
        )

    with_patients(lambda i: ("P0{}", "p{}")[i % 5 == 0].format(i % 6) if i % 7 else "NA")
    asked = {"backbone": features, "batch_size": 2, "replicates": 1}
    with pytest.raises(InputError, match="patient P00 lies in more than one split: train in row 2"):
        tiny.train(tmp_path / "run", **asked)
    run = tiny.train(tmp_path / "run", folds=2, **asked)
    patients = {row["path"]: row["video"][-1] for row in read_csv(tiny.frames)}
    for k in (0, 1):
        tested, validated = (
            {patients[row["path"]] for row in read_csv(run.folder / f"fold-{k}" / name)}
            for name in ("test-frames.csv", f"{VARIANT}/validation-frames.csv")
        )
        assert len(tested) == 3 and len(validated) == 1 and not tested & validated
    for name in (lambda i: "phantom", lambda i: "Anonymous" if i else "P1"):
        with_patients(name)
        assert not endoshot.check(tiny.frames, tiny.classes).problems
    with_patients(lambda i: "" if i % 6 else "P1")
    assert "patient P1 lies in more than one split" in endoshot.check(tiny.frames, tiny.classes).problems[0]


@pytest.mark.parametrize("column", ["Subject ID", "patient_no", "PatientNumber"])
def test_a_likely_column_of_patients_counts_if_it_groups_the_videos(tiny, column):
    def problems(cell):
        tiny.edit(
            lambda rows: [
                row.update({column: cell(i)}, video=f"{row['split']}{i % 6}") for i, row in enumerate(rows)
            ]
        )
        return endoshot.check(tiny.frames, tiny.classes).problems

    assert "patient P0 lies in more than one split" in problems(lambda i: f"P{i % 3}")[0]
    assert not problems(str) and not problems(lambda i: f"P{i % 4}") and not problems(lambda i: "study")


def test_intervals_leave_out_a_patient_s_videos_together(tiny, features, tmp_path):
    def intervals(name, cells):
        rows = [{key: row[key] for key in ("path", "labels", "split")} for row in read_csv(tiny.frames)]
        write_csv(tiny.frames, [row | cells(row["split"], i) for i, row in enumerate(rows)])
        tiny.train(tmp_path / name, backbone=features)
        _read_table.cache_clear()  # as in a later process
        data = gather(measurer_for_report(endoshot.open_run(tmp_path / name)))
        [one] = data.scored
        return data, [one.estimate("all", metric).low for metric in ("auroc", "map", "strict_accuracy")]

    _, by_video = intervals("videos", lambda split, i: {"video": f"{split}{i % 14}"})
    _, as_one = intervals("joined", lambda split, i: {"video": f"{split}{i % 7}"})
    data, found = intervals("patients", lambda s, i: {"video": f"{s}{i % 14}", "patient": f"{s} p{i % 7}"})
    assert None not in found and found == pytest.approx(as_one) and found != pytest.approx(by_video)
    assert "21 frames from 14 videos of 7 patients" in basis(data)
    data, found = intervals("lone", lambda split, i: {"video": f"{split}{i % 14}", "patient": split})
    assert found == [None] * 3 and "s2 is in 1 test patient" in str(find_warnings(data, []))
    _, found = intervals("none", lambda split, i: {"video": f"{split}{i % 14}", "patient": "phantom"})
    assert found == by_video


@pytest.mark.parametrize("videos", ["1 1 2 2", "1 1 1 1", "1 1 a b", "H1_PT1.mp4 H1_PT2.mp4 a b"])
def test_a_video_of_two_patients_is_refused(tiny, videos):
    names = videos.split()
    tiny.edit(
        lambda rows: [row.update(video=names[i % 4], patient="AB"[i % 2]) for i, row in enumerate(rows)]
    )
    with pytest.raises(InputError, match=rf"row 3: .* the patients A and B.* call this video B/{names[1]};"):
        read_frames(tiny.frames, read_classes(tiny.classes))


@pytest.mark.parametrize("cell", ["NA", "#N/A", "<NA>", "unknown", "-"])
def test_a_placeholder_names_no_video_and_no_patient(tiny, cell):
    cells = [(cell, "A"), (cell, "B"), ("c", cell), ("d", cell)]
    tiny.edit(
        lambda rows: [
            row.update(video=cells[i % 4][0], patient=cells[i % 4][1]) for i, row in enumerate(rows)
        ]
    )
    frames = read_frames(tiny.frames, read_classes(tiny.classes))
    assert frames.videos[:4] == by_patient(frames)[:4] == list("ABcd")


@pytest.mark.parametrize(("video", "patient"), [("p1", "P01"), ("1001", "1001")])
def test_a_patient_is_known_in_either_column(tiny, tmp_path, video, patient):
    def name(train, test):
        cells = {"train": train, "val": ("b", "B"), "test": test}
        tiny.edit(
            lambda rows: [
                row.update(zip(("video", "patient"), cells[row["split"]], strict=True)) for row in rows
            ]
        )

    for train, test in permutations([(video, ""), ("a", patient)]):
        name(train, ("c", "C"))
        run = tiny.train(tmp_path / train[0], replicates=1, epochs=1)
        name(train, test)
        assert f"patient {patient} lies in more" in endoshot.check(tiny.frames, tiny.classes).problems[0]
        write_csv(site := tiny.frames.with_name("site.csv"), read_csv(tiny.frames)[-5:])
        with pytest.raises(InputError, match="trained or validated on the video"):
            endoshot.evaluate(run.folder, site, tmp_path / "site")


@pytest.mark.parametrize("name", ["H1_PT00{}", "2023_pt{}"])
def test_patients_whose_names_end_like_a_part_are_not_one(tiny, name):
    tiny.edit(lambda rows: [row.update(video=i, patient=name.format(i % 3)) for i, row in enumerate(rows)])
    assert f"patient {name.format(0)} lies in more" in endoshot.check(tiny.frames, tiny.classes).problems[0]


def test_a_centre_s_other_patients_are_a_test(tiny, tmp_path):
    numbers = {"train": 1, "val": 2, "test": 3}
    tiny.edit(lambda rows: [row.update(video="", patient=f"H1_PT{numbers[row['split']]}") for row in rows])
    run, rows = tiny.train(tmp_path / "run", replicates=1, epochs=1), read_csv(tiny.frames)
    write_csv(tiny.frames, tested := [row for row in rows if row["split"] == "test"])
    assert endoshot.evaluate(run.folder, tiny.frames, tmp_path / "new").finished(VARIANT)
    write_csv(tiny.frames, [row | {"patient": "h1_pt02"} for row in tested])
    with pytest.raises(InputError, match="trained or validated on the video or patient h1_pt02"):
        endoshot.evaluate(run.folder, tiny.frames, tmp_path / "known")


def test_another_video_of_a_patient_in_training_is_no_test(tiny, tmp_path):
    numbers = {"train": 1, "val": 2, "test": 3}
    tiny.edit(lambda rows: [row.update(video=(n := numbers[row["split"]]), patient=4 - n) for row in rows])
    few, rows = {"replicates": 1, "epochs": 1}, read_csv(tiny.frames)
    run = tiny.train(tmp_path / "run", **few)
    assert endoshot.evaluate(run.folder, tiny.frames, tmp_path / "own", split="test").finished(VARIANT)

    write_csv(tiny.frames, [row | {"patient": "03"} for row in rows if row["split"] == "test"])
    for split in (None, "test"):
        with pytest.raises(InputError, match="trained or validated on the video or patient 03"):
            endoshot.evaluate(run.folder, tiny.frames, tmp_path / "site", split=split)
    write_csv(tiny.frames, [row | {"patient": int(row["video"])} for row in rows])
    with pytest.raises(InputError, match="the test video or patient 3"):
        tiny.train(tmp_path / "leaky", init=run.replicate(VARIANT, 0).weights, **few)


@pytest.mark.parametrize(
    ("videos", "patients", "groups"),
    [("abc", "312", "abc"), ("12", "21", "12"), ("12", "2 ", "11"), ("dcbaab", "12 2 1", "babaab")],
)
def test_videos_are_joined_by_their_patients_and_by_nothing_else(tiny, videos, patients, groups):
    frames = read_frames(tiny.frames, read_classes(tiny.classes)).take(range(len(videos)))
    frames = replace(frames, videos=list(videos), patients=[patient.strip() for patient in patients])
    assert by_patient(frames) == list(groups)


def test_folds_divide_frames_without_a_video_only_if_they_are_independent(tiny, features, tmp_path):
    tiny.edit(lambda rows: [row.pop("video") for row in rows])
    asked = {"backbone": features, "folds": 3, "batch_size": 2, "replicates": 1}
    with pytest.raises(InputError, match=r"row 2: --folds divides by video.*--independent-frames"):
        tiny.train(tmp_path / "run", **asked)
    run = tiny.train(tmp_path / "run", independent_frames=True, **asked)
    assert [len(read_csv(run.folder / f"fold-{k}/test-frames.csv")) for k in range(3)] == [27] * 3
    assert len(set(run.test_frames().paths)) == 81


def test_a_frame_with_a_later_split_s_content_is_left_out_and_counted(tiny, tmp_path):
    images = tiny.folder / "images"
    shutil.copy(images / "train10.png", images / "test03.png")
    Image.open(images / "train11.png").save(images / "val05.png", "BMP")
    for name in ("train12", "train13", "val06", "test04"):
        Image.new("RGB", (8, 8)).save(images / f"{name}.png")
    shutil.copy(images / "train20.png", images / "train21.png")
    run = tiny.train(tmp_path / "run", replicates=1)
    record = run.record.variants[VARIANT]
    assert (record.left_out[f"training {REPEATS}"], record.left_out[f"validation {REPEATS}"]) == (4, 1)
    assert record.frames["test"] == 21 and format_of(run) == 3

    gone = {f"images/{name}.png" for name in ("train10", "train11", "train12", "train13", "val06")}
    write_csv(tiny.frames, [row for row in read_csv(tiny.frames) if row["path"] not in gone])
    assert numbers_of(tiny.train(tmp_path / "without", replicates=1).folder) == numbers_of(run.folder)


def test_equal_features_count_for_their_own_variant_alone(tiny, features, tmp_path):
    rows = np.load(features)
    rows[70] = rows[10]
    np.save(tmp_path / "twins.npy", rows)
    variants = {"a": tiny.settings(backbone=features), "b": tiny.settings(backbone=tmp_path / "twins.npy")}
    run = endoshot.study(tiny.frames, tiny.classes, tmp_path / "run", variants, tiny.options())
    assert [one.left_out.get(f"training {REPEATS}") for one in run.record.variants.values()] == [None, 1]

    np.save(features, np.ones((81, 8)))
    with pytest.raises(InputError, match=f"(?s)no usable training frames.*left out: 44 training {REPEATS}"):
        tiny.train(tmp_path / "other", backbone=features)


def test_a_sweep_s_members_need_the_same_groups(tiny, features, tmp_path):
    base = tiny.settings(backbone=features, sweep="tuned")
    other = replace(base, groups={"scissors": "seen"})

    def study(out, variants, **changes):
        options = tiny.options(replicates=1, **changes)
        return endoshot.study(tiny.frames, tiny.classes, tmp_path / out, variants, options)

    for changes in ({}, {"folds": 2}, {"rotate_unseen": True}):
        with pytest.raises(InputError, match="sweep 'tuned': Scissors is s2 in 'a' and seen in 'b'"):
            study("run", {"a": base, "b": other}, **changes)
    study("run", {"a": base, "same": replace(base, groups={"Hook": "seen"})})
    with pytest.raises(InputError, match="in its sweep, the group of Scissors was 's2', now 'seen'"):
        study("run", {"b": other})


def test_a_sweep_s_members_need_the_same_number_of_examples(tiny, tmp_path):
    base = tiny.settings(backbone=tiny.random_features(24), head="ridge", sweep="tuned")
    study = partial(endoshot.study, tiny.frames, tiny.classes, tmp_path / "run", options=tiny.options())
    with pytest.raises(InputError, match="'a' and 'b' differ in shots"):
        study({"a": base, "b": replace(base, shots=1)})
    study({"a": base})
    with pytest.raises(InputError, match="in its sweep, --shots was 0, now 1"):
        study({"a": base, "b": replace(base, shots=1)})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"finetune": True}, "starts from random ones"),
        ({"shuffle_text": True, "no_s2_text": True, "rotate_unseen": True}, "Grasper would keep its own"),
    ],
)
def test_a_setting_that_would_not_do_what_the_report_says_is_refused(tiny, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        tiny.train(tmp_path / "run", batch_size=2, **changes)


def test_a_class_in_every_training_frame_is_warned_of(tiny):
    rows = read_csv(tiny.frames)
    write_csv(
        tiny.frames, [row | {"labels": row["labels"] + "|Hook" * (row["split"] == "train")} for row in rows]
    )
    warnings = endoshot.check(tiny.frames, tiny.classes).warnings
    assert "class Hook (seen) is in every train frame, so it cannot be learned" in warnings


@pytest.mark.parametrize("method", [{}, {"loss": "bce"}, {"head": "ridge"}])
def test_one_seen_class_cannot_be_learned(tiny, features, tmp_path, method):
    asked = {"backbone": features, "groups": {"Hook": "s1", "Clipper": "s1"}, "batch_size": 2}
    with pytest.raises(InputError, match="Grasper is the only seen class"):
        tiny.train(tmp_path / "run", **asked, **method)


def test_features_that_are_rewritten_during_a_run_do_not_reach_it(tiny, features, tmp_path, monkeypatch):
    calm = tiny.train(tmp_path / "calm", backbone=features)

    def rewriting(call):
        def rewritten(*arguments):
            np.save(features, np.load(features)[::-1])
            return call(*arguments)

        return rewritten

    monkeypatch.setattr(Pool, "train", rewriting(Pool.train))
    assert numbers_of(tiny.train(tmp_path / "run", backbone=features).folder) == numbers_of(calm.folder)
    monkeypatch.setattr(stores, "copy_features", rewriting(stores.copy_features))
    with pytest.raises(InputError, match="changed while the run was starting"):
        tiny.train(tmp_path / "other", backbone=features)


def test_a_class_that_no_training_frame_shows_never_counts_as_seen(tiny, tmp_path, no_report):
    tiny.edit(
        lambda rows: [
            row.update(labels=row["labels"].replace("Hook", "Grasper"))
            for row in rows
            if row["split"] == "train"
        ]
    )
    cause = "no usable training frame shows Hook of the group 'seen'"
    assert [cause in problem for problem in endoshot.check(tiny.frames, tiny.classes).problems] == [True]
    with pytest.raises(endoshot.InputError, match=cause):
        tiny.train(tmp_path / "run")
    run = tiny.train(tmp_path / "run", groups={"Hook": "s2"}, epochs=1, replicates=1)
    assert run.classes("phrases-zscore").groups.count("seen") == 2


def test_initial_weights_must_not_have_seen_the_test_frames(tiny, tmp_path):
    few = {"replicates": 1, "epochs": 1}
    shutil.copy(tiny.folder / "images/test00.png", tiny.folder / "images/train43.png")  # which is left out
    first = tiny.train(tmp_path / "first", **few)
    endoshot.export(first.folder, exported := tmp_path / "model.safetensors")
    swap = {"train": "test", "test": "train", "val": "val"}
    rows = read_csv(tiny.frames)
    write_csv(tiny.frames, [row | {"split": swap[row["split"]]} for row in rows])
    for init in (exported, first.replicate(VARIANT, 0).weights):
        with pytest.raises(InputError, match="was trained or validated on 43 or more of the test frames"):
            tiny.train(tmp_path / "leaky", init=init, batch_size=2, **few)

    names = {"train1": "new", "test1": "Train_1"}  # as if other frames of it were extracted
    write_csv(tiny.frames, [row | {"video": names.get(row["video"], row["video"])} for row in rows])
    with pytest.raises(InputError, match="was trained or validated on the test video Train_1"):
        tiny.train(tmp_path / "leaky", init=init, **few)
    shared = tiny.train(tmp_path / "shared", init=init, allow_shared_videos=True, **few)
    assert "train1" in read_trained_on(shared, VARIANT).videos, "so that evaluate refuses it too"
    moved = shutil.copy(init, tmp_path / "moved.safetensors")
    resumed = tiny.train(shared.folder, init=moved, allow_shared_videos=True, **few)
    assert "train1" in read_trained_on(resumed, VARIANT).videos

    write_csv(tiny.frames, rows[14:])
    second = tiny.train(tmp_path / "second", init=exported, **few)
    write_csv(tiny.frames, [row | {"video": "other"} for row in rows[:14]])
    with pytest.raises(InputError, match="was trained or validated on this very frame, and 13 more"):
        endoshot.evaluate(second.folder, tiny.frames, tmp_path / "site")


@needs_av
def test_a_still_of_a_test_video_leaves_training_under_the_default_decoder(tiny, tmp_path):
    video = save_video(tiny.folder / "op.mp4", 4)
    dict(read_pictures(video, [2]))[2].save(tiny.folder / "images/train10.png")
    filmed = {"path": "op.mp4", "frame": 2, "labels": "Hook", "video": "op", "split": "test"}
    write_csv(tiny.frames, [filmed, *read_csv(tiny.frames)])
    record = tiny.train(tmp_path / "run", decoder="auto", replicates=1, epochs=1).record
    assert record.variants[VARIANT].left_out[f"training {REPEATS}"] == 1
    assert record.configuration["decoder"] == "pillow"


@pytest.mark.parametrize("other", ["{folder}/a.mp4", "./a.mp4", "link.mp4"])
def test_a_video_file_is_found_in_two_splits_however_it_is_spelled(tmp_path, other):
    (tmp_path / "link.mp4").symlink_to("a.mp4")
    paths = {"train": "a.mp4", "test": other.format(folder=tmp_path)}
    rows = [
        {"path": path, "frame": i, "labels": "", "video": f"case{i}", "split": split}
        for i, (split, path) in enumerate(paths.items())
    ]
    write_csv(tmp_path / "t.csv", rows)
    frames = read_frames(tmp_path / "t.csv", Classes(("Hook",), ("seen",), ("",)))
    assert shared_videos(frames) == {"a.mp4": {"train": 0, "test": 1}}


def test_a_table_that_is_sorted_without_its_features_does_not_resume(tiny, features, tmp_path):
    tiny.train(tmp_path / "run", backbone=features, epochs=1)
    tiny.edit(lambda rows: rows.sort(key=lambda row: row["split"]))
    with pytest.raises(
        InputError, match=r"a sorted table needs a sorted file\s+train rows of the features was"
    ):
        tiny.train(tmp_path / "run", backbone=features, epochs=1)
