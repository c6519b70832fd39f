import csv
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from endoshot.engine.synthetic import CONTROL_CLASSES, DEMO_CLASSES, draw_control, draw_demo
from endoshot.engine.synthetic.parts import SHAFTS, TIPS
from endoshot.loaders.tables.classes import read_classes
from endoshot.loaders.tables.frames import read_frames

SETS = {"demo": (draw_demo, 0.07, DEMO_CLASSES), "control": (draw_control, 0.08, CONTROL_CLASSES)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SETS}
    for name, (draw, scale, _) in SETS.items():
        draw(folders[name], scale)
    return folders


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def labels(row):
    return set(row["labels"].split("|")) - {""}


@pytest.mark.parametrize(
    ("name", "size", "counts", "crowds"),
    [("demo", (1920, 1080), [22, 4, 13], {0, 1, 2, 3}), ("control", (320, 180), [160, 24, 48], {1, 2})],
)
def test_frames_videos_and_splits(folders, name, size, counts, crowds):
    frames = rows(folders[name] / "frames.csv")
    assert [sum(row["split"] == split for row in frames) for split in ("train", "val", "test")] == counts
    assert len({(row["video"], row["split"]) for row in frames}) == len({row["video"] for row in frames})
    assert {len(labels(row)) for row in frames} <= crowds
    for row in frames:
        with Image.open(folders[name] / row["path"]) as image:
            assert (image.format, image.size) == ("JPEG", size)


@pytest.mark.parametrize("name", SETS)
def test_the_loaders_read_the_tables(folders, name):
    classes = read_classes(folders[name] / "classes.csv")
    frames = read_frames(folders[name] / "frames.csv", classes)
    assert list(classes.names) == [instrument.name for instrument in SETS[name][2]]
    assert len(frames) == len(rows(folders[name] / "frames.csv"))


@pytest.mark.parametrize("name", SETS)
def test_unseen_classes_stay_out_of_earlier_splits(folders, name):
    group = {row["name"]: row["group"] for row in rows(folders[name] / "classes.csv")}
    shown = {"train": set(), "val": set(), "test": set()}
    for row in rows(folders[name] / "frames.csv"):
        shown[row["split"]] |= labels(row)
    assert shown["train"] == {label for label in group if group[label] == "seen"}
    assert {group[label] for label in shown["val"]} == {"seen", "s1"}
    assert {group[label] for label in shown["test"]} == {"seen", "s1", "s2"}


@pytest.mark.parametrize(
    ("classes", "sizes", "cover"), [(DEMO_CLASSES, (4, 2, 2), 1), (CONTROL_CLASSES, (24, 4, 8), 4)]
)
def test_unseen_classes_are_new_combinations_of_seen_parts(classes, sizes, cover):
    assert Counter(each.group for each in classes) == dict(zip(("seen", "s1", "s2"), sizes, strict=True))
    assert len({each.phrase for each in classes}) == len(classes)
    seen = Counter(part for each in classes if each.group == "seen" for part in (each.shaft, each.tip))
    assert {seen[part] for each in classes for part in (each.shaft, each.tip)} == {cover}


@pytest.mark.parametrize("name", SETS)
def test_the_parts_that_stand_out_at_64_pixels_are_those_in_the_sentences(folders, name):
    colours = {f"{shaft} shaft": colour for shaft, colour in SHAFTS.items()}
    colours |= {tip.words: tip.colour for tip in TIPS.values()}
    reach = [20 if words == "black shaft" else 60 for words in colours]  # shadowed tissue is almost black
    phrase = {row["name"]: row["phrase"] for row in rows(folders[name] / "classes.csv")}
    for row in rows(folders[name] / "frames.csv"):
        with Image.open(folders[name] / row["path"]) as image:
            pixels = np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR), dtype=float)
        distances = np.linalg.norm(pixels[:, :, None] - np.array(list(colours.values())), axis=3)
        part = (distances == distances.min(2, keepdims=True)) & (distances < reach)
        # Whole 2 x 2 patches, because the edge between two parts may blend into the colour of a third.
        areas = (part[1:, 1:] & part[:-1, 1:] & part[1:, :-1] & part[:-1, :-1]).sum((0, 1))
        named = np.array([any(words in phrase[label] for label in labels(row)) for words in colours])
        assert (areas[named] > max(10, areas[~named].max())).all(), (row, areas)


@pytest.mark.parametrize("draw", [draw_demo, draw_control])
def test_drawing_again_gives_the_same_bytes(tmp_path, draw):
    files = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        draw(folder, scale=0.005)
        files.append({path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")})
    assert len(files[0]) > 2
    assert files[0] == files[1]
