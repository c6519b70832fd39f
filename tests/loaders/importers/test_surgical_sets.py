"""The published sets' folds, editions, rates and drafts."""

import json

import pytest
from label_files import imported, labels_of, put, splits_of, touch
from pictures import needs_av, save_video
from tiny import read_csv, write_csv

from endoshot.engine.plan.parts import fold_tables
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import import_dataset
from endoshot.loaders.importers.known_classes import draft_classes
from endoshot.loaders.tables.frames import read_frames

CHOLECT45_FOLDS = [  # sorted, from dataloader_pth.py of github.com/CAMMA-public/cholect50
    [2, 6, 14, 23, 25, 50, 51, 66, 79],
    [5, 15, 26, 32, 40, 47, 48, 70, 80],
    [8, 10, 18, 31, 36, 52, 57, 68, 73],
    [12, 22, 27, 29, 42, 49, 60, 65, 75],
    [1, 4, 13, 35, 43, 56, 62, 74, 78],
]
CHOLECT50_FOLDS = [[*own, more] for own, more in zip(CHOLECT45_FOLDS, (111, 96, 103, 110, 92), strict=True)]
ROBOTIC = (
    "needle driver, cadiere forceps, bipolar forceps, monopolar curved scissors, prograsp forceps, force bipolar, "
    "vessel sealer, permanent cautery hook/spatula, clip applier, grasping retractor, tip-up fenestrated grasper, "
    "stapler, suction irrigator, bipolar dissector"
)
OTHER_SETS = (
    "biomarker, Charleux canula, hydrodissection canula, Rycroft canula, viscoelastic cannula, cotton, "
    "capsulorhexis cystotome, Bonn forceps, capsulorhexis forceps, Troutman forceps, needle holder, "
    "irrigation/aspiration handpiece, phacoemulsifier handpiece, vitrectomy handpiece, implant injector, "
    "primary incision knife, secondary incision knife, micromanipulator, suture needle, Mendez ring, Vannas scissors, "
    "coagulation, suction-irrigation, specimen bag, undefined shaft, cystic_plate, calot_triangle, tool"
)


@pytest.mark.parametrize(
    ("format", "folds"), [("cholect45", CHOLECT45_FOLDS), ("cholect50", CHOLECT50_FOLDS)]
)
def test_five_folds_test_the_official_videos(tmp_path, out, format, folds):
    content = json.dumps({"categories": {"instrument": {0: "hook"}}, "annotations": {0: [[0, 0]]}})
    put(tmp_path, {"dict/instrument.txt": "0:hook"})
    for name in (f"VID{number:02}" for own in folds for number in own):
        put(tmp_path, {f"instrument/{name}.txt": "0,1", f"labels/{name}.json": content})
        touch(tmp_path, [f"data/{name}/000000.png"])
    table = read_frames(out, import_dataset(format, tmp_path, out).classes, with_splits=False)
    tested = [own.take(own.splits == "test").videos for own in fold_tables(table, 5, False)]
    assert [sorted(int(video[3:]) for video in own) for own in tested] == folds
    for number in folds[0]:
        (tmp_path / f"data/VID{number:02}/000000.png").unlink()
    assert "folds: none" in imported(format, tmp_path, out)[1] and "fold" not in read_csv(out)[0]


def cataracts_table(shown, padding=None):
    """`shown` says for each frame whether it has cotton. The 2018 edition pads it before and after."""
    if padding is None:
        return "\n".join(["Frame,cotton", *(f"{n},{int(one)}" for n, one in enumerate(shown, 1))])
    rows = ["0,0"] * padding + [f"1,{int(one)}" for one in shown] + ["0,0"] * padding
    return "\n".join(["Frame,to_be_evaluated,cotton", *(f"{n},{row}" for n, row in enumerate(rows, 1))])


@needs_av
def test_cataracts_reads_one_of_its_editions(tmp_path, out):
    shown, truth = [0, 1, 1, 0], tmp_path / "ground_truth"
    put(
        truth,
        {
            "CATARACTS_2017/train_gt/train01.csv": cataracts_table(shown),
            "CATARACTS_2018/images/micro_train_gt/train01.csv": cataracts_table(shown[:3], 2),
            "CATARACTS_2018/images/tray_train_gt/train01.csv": cataracts_table([1] * 7, 0),
            "CATARACTS_2020/train_gt/train01.csv": "Frame,Steps\n1,0\n2,5",
        },
    )
    touch(tmp_path, ["videos/tray/train01.mp4"])
    for source, frames, expected in (
        (truth, 4, dict(enumerate(shown))),
        (truth / "CATARACTS_2018", 7, {2: 0, 3: 1, 4: 1}),  # a frame for each row
        (truth / "CATARACTS_2018", 3, {0: 0, 1: 1, 2: 1}),  # a frame for each row that is evaluated
    ):
        save_video(tmp_path / "videos/micro/train01.mp4", frames)
        rows, _, names = imported("auto", source, out, every=1, images=None if source == truth else tmp_path)
        assert names == ["cotton"]
        assert {name: len(own) for name, own in labels_of(rows).items()} == {
            f"videos/micro/train01.mp4#{frame}": one for frame, one in expected.items()
        }
    with pytest.raises(InputError, match="labels no tools"):
        import_dataset("cataracts", truth / "CATARACTS_2020", out)


@pytest.mark.parametrize(("rate", "first"), [(29.18, 0), (29.18, 1), (30, 0), (30, 1), (24, 1)])
def test_cataracts_images_at_one_a_second_do_not_drift(tmp_path, out, rate, first):
    seconds = 200
    shown = [round(frame / rate) % 2 for frame in range(int(seconds * rate))]
    put(tmp_path, {"train01.csv": cataracts_table(shown)})
    touch(tmp_path, [f"train01/{second + first}.jpg" for second in range(seconds)])
    options = {"numbering": f"from-{first}"}
    if rate == 24:
        with pytest.raises(InputError, match="would drift"):
            import_dataset("cataracts", tmp_path, out, **options)
        options["fps"] = rate
    rows, said, _ = imported("cataracts", tmp_path, out, **options)
    assert f"at {rate} fps" in said
    assert labels_of(rows) == {
        f"train01/{second + first}.jpg": {"cotton"} if second % 2 else set() for second in range(seconds)
    }


def test_heichole_s_videos_go_by_their_numbers(tmp_path, out):
    numbers = {1: "train", 2: "val", 15: "train", 16: "test", 24: "test"}
    put(tmp_path, {f"Hei-Chole{n}_Annotation_Instrument.csv": "0,1" + ",0" * 20 for n in numbers})
    touch(tmp_path, [f"Hei-Chole{n}/0.png" for n in numbers])
    rows, _, _ = imported("heichole", tmp_path, out, lists={"val": [2], "test": ["16-24"]})
    assert splits_of(rows) == {f"Hei-Chole{n}/0.png": split for n, split in numbers.items()}


def test_each_instrument_of_the_named_sets_has_its_own_sentence():
    phrases = draft_classes(ROBOTIC.split(", "), []).phrases
    assert all(phrases) and len(set(phrases)) == 14
    assert all(draft_classes(OTHER_SETS.split(", "), []).phrases)


def test_a_robotic_draft_holds_out_rare_tools(tmp_path, out):
    counts = dict(zip(ROBOTIC.split(", "), (40, 30, 30, 20, 20, 20, 20, 20, 20, 6, 5, 4, 3, 1), strict=True))
    rows = [
        {"path": f"{place}_{n}.png", "labels": name, "video": f"case{n}"}
        for place, (name, count) in enumerate(counts.items())
        for n in range(count)
    ]
    write_csv(tmp_path / "l.csv", rows)
    classes = import_dataset("table", tmp_path, out).classes
    groups = dict(zip(classes.names, classes.groups, strict=True))
    unseen = [name for name in counts if groups[name] != "seen"]
    assert set(list(counts)[-5:]) <= set(unseen) and sum(map(counts.get, unseen)) <= len(rows) / 4
    assert groups["bipolar forceps"] == "seen" and groups["bipolar dissector"] == "s2"
    assert min(map(classes.groups.count, ("s1", "s2"))) > 1


def test_endoscapes_says_that_it_has_one_class_of_tools(tmp_path, out):
    content = {
        "images": [{"id": 1, "file_name": "1_25.jpg", "video_id": 1}],
        "categories": [{"id": 6, "name": "tool"}],
        "annotations": [{"image_id": 1, "category_id": 6}],
    }
    put(tmp_path, {"train/annotation_coco.json": json.dumps(content), "train/1_25.jpg": "x"})
    assert "one class, tool, for all instruments" in imported("auto", tmp_path, out)[1]
