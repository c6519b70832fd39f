import json
from argparse import ArgumentParser

import numpy as np
import pytest
from label_files import SECONDS, put, tool_file, tools_at, touch, written

from endoshot.engine.cli import import_
from endoshot.engine.plan import protocol
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import import_dataset
from endoshot.loaders.importers.splits import draw_splits, listed_splits


@pytest.mark.parametrize(
    ("numbers", "first", "step", "found"),
    [
        (range(SECONDS), 0, 1, "from 0"),
        (range(SECONDS + 2), 0, 1, "from 0"),
        ([n for n in range(SECONDS + 1) if n != 4], 0, 1, "from 0"),
        (range(1, SECONDS + 1), 1, 1, "from 1"),
        (range(1, SECONDS + 3), 1, 1, "from 1"),
        ([50, 75, 250], 0, 25, "own frame numbers"),
        (range(25 * SECONDS), 0, 25, "own frame numbers"),
        (range(1, 25 * SECONDS + 1), 1, 25, "own frame numbers, from 1"),
    ],
)
def test_frames_join_labels_by_number(tmp_path, out, numbers, first, step, found):
    put(
        tmp_path,
        {"tool_annotations/video07-tool.txt": tool_file(), "phase_annotations/video07-phase.txt": "x"},
    )
    touch(tmp_path, [f"frames/video07/{n}.png" for n in numbers])
    notes = import_dataset("cholec80", tmp_path, out).notes
    expected = {f"{n}.png": tools_at(s) for s in range(SECONDS) if (n := first + s * step) in numbers}
    assert {name: row[0] for name, row in written(out).items()} == expected
    assert notes[0].endswith(found)
    assert f"{SECONDS - len(expected)} label rows, {len(numbers) - len(expected)} images" in notes[1]


@pytest.mark.parametrize("numbers", [range(1, SECONDS), range(3, SECONDS), range(5), range(2 * SECONDS)])
def test_an_unclear_numbering_needs_the_option(tmp_path, out, numbers):
    put(tmp_path, {"video07-tool.txt": tool_file()})
    touch(tmp_path, [f"video07_{n:06}.png" for n in numbers])
    with pytest.raises(InputError, match="--numbering"):
        import_dataset("cholec80", tmp_path, out)
    assert not out.exists()
    import_dataset("cholec80", tmp_path, out, numbering="from-1")
    assert written(out)["video07_000004.png"][0] == tools_at(3)


def test_m2cai16_names_do_not_meet_the_wrong_video(tmp_path, out):
    put(tmp_path, {"video01-tool.txt": tool_file(), "video67-tool.txt": tool_file()})
    touch(tmp_path, ["v01_000100.jpg"])
    with pytest.raises(InputError, match="--video-offset 66"):
        import_dataset("cholec80", tmp_path, out)
    import_dataset("cholec80", tmp_path, out, video_offset=66)
    assert written(out) == {"v01_000100.jpg": (tools_at(4), "video67", "train")}


@pytest.mark.parametrize("fps", [25, 30])
def test_rows_point_into_the_video(tmp_path, out, fps):
    av = pytest.importorskip("av")
    put(tmp_path, {"test_dataset/tool_video_11.txt": tool_file(4)})
    with av.open(str(tmp_path / "test_dataset/tool_video_11.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=fps, width=16, height=16)
        for _ in range(60):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        container.mux(stream.encode())
    if fps != 25:
        with pytest.raises(InputError, match="runs at 30 fps"):
            import_dataset("m2cai16-tool", tmp_path, out)
    import_dataset("m2cai16-tool", tmp_path, out, numbering="auto" if fps == 25 else "frame")
    assert written(out) == {25 * s: (tools_at(s), "tool_video_11", "test") for s in range(3)}


def test_cholect50(tmp_path, out):
    annotations = {"9": [[7, 1], [8, 1], [9, 0]], "2": [[-1, -1]], "4": [[3, 0]]}
    content = {"categories": {"instrument": {"1": "hook", "0": "grasper"}}, "annotations": annotations}
    put(tmp_path, {"labels/VID13.json": json.dumps(content)})
    touch(tmp_path, [f"videos/VID13/{n:06}.png" for n in range(15)])
    assert import_dataset("cholect50", tmp_path / "labels", out).classes.names == ("grasper", "hook")
    labels = {name: row[0] for name, row in written(out).items()}
    assert labels == {"000002.png": set(), "000004.png": {"grasper"}, "000009.png": {"grasper", "hook"}}


def test_voc_s_own_split_is_drawn_anew_if_it_tears_a_video_unless_it_is_to_be_kept(tmp_path, out):
    xml = "<annotation><filename>v1_1.jpg</filename>{}</annotation>"
    item = "<object><name>{}</name><part><name>tip</name></part></object>"
    objects = {"v1_1": ["Hook", "hook"], "v1_2": [], "v2_1": ["Bag"], "v2_2": ["Bag"]}
    put(
        tmp_path,
        {f"Annotations/{n}.xml": xml.format("".join(map(item.format, o))) for n, o in objects.items()},
    )
    put(tmp_path / "ImageSets/Main", {"train.txt": "v1_1\r\n", "val.txt": "v1_2\n", "test.txt": "v2_1\n"})
    touch(tmp_path, [*(f"JPEGImages/{name}.jpg" for name in objects), "Annotations/._v1_1.xml"])
    imported = import_dataset("voc", tmp_path, out, keep_split=True)
    assert "needs --allow-shared-videos" in "".join(imported.notes)
    assert written(out) == {
        "v1_1.jpg": ({"Hook"}, "v1", "train"),
        "v1_2.jpg": (set(), "v1", "val"),
        "v2_1.jpg": ({"Bag"}, "v2", "test"),
    }
    assert imported.warnings == ["left out 1 frames that are in no split"]
    assert imported.frames.paths[0] == "JPEGImages/v1_1.jpg"
    assert "pouch" in imported.classes.phrases[0]
    for options, note in (({}, "1 video(s) in more than one split: v1"), ({"resplit": True}, "is not used")):
        assert note in "".join(import_dataset("voc", tmp_path, out, **options).notes)
        assert len({row[1:] for row in written(out).values()}) == 2
    with pytest.raises(InputError, match="--keep-split cannot go with"):
        import_dataset("voc", tmp_path, out, resplit=True, keep_split=True)


@pytest.mark.parametrize("names", ["[hook, no]", "{1: no, 0: hook}"])
def test_yolo(tmp_path, out, names):
    settings = f"path: /another/machine\ntrain: ../a/images\nval: images/b\ntest: list.txt\nnames: {names}\n"
    labels = {
        "a/labels/p_1.txt": "1 .5 .5 .1 .1\n0 .5 .5 .1 .1\n",
        "labels/b/q_1.txt": "",
        "c/r_1.txt": "1 0 0 1 1",
    }
    put(tmp_path, {"data.yaml": settings, "list.txt": "./c/r_1.jpg\n", **labels})
    touch(tmp_path, ["a/images/p_1.jpg", "images/b/q_1.jpg", "c/r_1.jpg"])
    import_dataset("yolo", tmp_path, out, video_pattern=r"(\w)_1\.jpg")
    assert written(out) == {
        "p_1.jpg": ({"hook", "no"}, "p", "train"),
        "q_1.jpg": (set(), "q", "val"),
        "r_1.jpg": ({"no"}, "r", "test"),
    }


def coco(category=1):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": "VID03_1.png"}, {"id": 2, "file_name": "VID03_2.png"}],
            "categories": [{"id": "1", "name": "=hook"}],
            "annotations": [{"image_id": "2", "category_id": category}],
        }
    )


def test_coco_finds_each_file_s_own_images(tmp_path, out):
    put(tmp_path, {f"annotations/instances_{split}2017.json": coco() for split in ("val", "test")})
    touch(tmp_path, [f"{split}2017/VID03_{n}.png" for split in ("val", "test") for n in (1, 2)])
    frames = import_dataset("coco", tmp_path / "annotations", out, keep_split=True).frames
    assert [path.partition("2017")[0] for path in frames.paths] == frames.splits.tolist()
    assert [row[:2] for row in written(out).values()] == [(set(), "VID03"), ({"=hook"}, "VID03")]


def test_chest_x_rays(tmp_path, out):
    names = [f"0000000{patient}_00{visit}.png" for patient in range(1, 6) for visit in range(2)]
    rows = [f"{name},{'No Finding' if '_001' in name else 'Mass|Hernia'},{name[7]}" for name in names]
    put(tmp_path, {"Data_Entry_2017.csv": "\r\n".join(["Image Index,Finding Labels,Patient ID", *rows])})
    put(tmp_path, {"test_list.txt": "\n".join(names[:2]), "train_val_list.txt": "\n".join(names[2:])})
    touch(tmp_path, [f"images_001/images/{name}" for name in names])
    frames = import_dataset("nih", tmp_path, out).frames
    assert [written(out)[name] for name in names[:2]] == [
        ({"Mass", "Hernia"}, "00000001", "test"),
        (set(), "00000001", "test"),
    ]
    assert [len(videos) for videos in protocol.videos_by_split(frames).values()] == [3, 1, 1]

    put(tmp_path, {"lists/val.txt": f"images_001/{names[0]} 0 0 0 1" + " 0" * 9 + " 1\n"})
    import_dataset("cxr-ml-gzsl", tmp_path / "lists", tmp_path / "new" / "f.csv", tmp_path)
    assert written(tmp_path / "new" / "f.csv") == {names[0]: ({"Infiltration", "Hernia"}, "00000001", "val")}


@pytest.mark.parametrize(
    ("format", "files", "cause"),
    [
        (
            "cholec80",
            {"video01-tool.txt": tool_file() + "25\t0\t0\t0\t0\n"},
            "row 14: frame 25 is listed twice",
        ),
        ("cholec80", {"video01-tool.txt": tool_file()}, "--images"),
        ("cholec80", {"video01-tool.txt": tool_file(), "1/0.png": "", "1/00.jpg": ""}, "both"),
        ("cholect50", {"VID01.json": "[]"}, "not as CholecT50"),
        ("coco", {"a.json": "{\n,"}, "row 2: not valid JSON"),
        ("coco", {"a.json": coco(9)}, "annotation 1: no category has the id 9"),
        ("coco", {"a.json": coco(), "x/VID03_1.png": "", "y/VID03_1.png": ""}, "could be"),
        ("voc", {"a.xml": "<annotation>"}, "not valid XML"),
        ("voc", {}, r"no \*.xml file"),
        ("yolo", {"data.yaml": "names: [a]", "a.jpg": "", "a.txt": "\n3 0 0 1 1"}, "row 2: '3' is no class"),
        ("yolo", {"data.yaml": "nc: 3"}, "needs `names`"),
        ("yolo", {"data.yaml": "nc: 3\nnames: [a, b]"}, "`nc` is 3, but `names` has 2"),
        ("cxr-ml-gzsl", {"val.txt": "a.png" + " 0" * 15}, "row 1: needs a path and 14 flags"),
        ("tiff", {}, "unknown format"),
    ],
)
def test_bad_sources_name_the_cause_and_write_nothing(tmp_path, out, format, files, cause):
    put(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        import_dataset(format, tmp_path, out)
    assert not list(tmp_path.glob("*.csv"))


def test_lists_of_videos():
    videos = ["video01", "video02", "video10", "Other"]
    assert listed_splits(videos, {"val": ["other"], "test": ["2-10"]}) == ["train", "test", "test", "val"]
    assert listed_splits(videos, {"train": ["1"], "test": ["video10"]}) == ["train", "", "test", ""]
    with pytest.raises(InputError, match=r"(?s)both --val and --test.*--test 7: no such video"):
        listed_splits(videos, {"val": ["1"], "test": ["1-2", "7"]})


def test_a_drawn_split_gives_each_split_its_rare_classes():
    groups, splits = ["seen", "seen", "s1", "s2"], ["train", "val", "test"]
    videos = np.repeat(np.arange(40), 3)
    labels = np.zeros((120, 4), bool)
    labels[::3, 0] = True
    labels[[1, 4, 7], 1] = labels[[10, 13], 2] = labels[16, 3] = True
    draws = [draw_splits(videos.astype(str).tolist(), labels, groups, splits, seed) for seed in (0, 0, 1, 2)]
    for draw in draws:
        assert (draw.reshape(40, 3) == draw[::3, None]).all()
        assert [labels[draw == split].any(axis=0).sum() for split in splits] == [2, 3, 4]
        assert abs((draw == "train").mean() - 0.6) < 0.1
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != draws[2]).any()


def test_the_command_warns_writes_and_loses_nothing(tmp_path, out, capsys):
    put(tmp_path, {f"video0{v}-tool.txt": tool_file() for v in (1, 2)})
    touch(tmp_path, [f"video0{v}_{n}.png" for v in (1, 2) for n in range(SECONDS)])
    mine = "name;group\nscissors;seen\nhook;seen\ngrasper;s2\nclipper;s1\n"
    put(tmp_path, {"classes.csv": mine, "frames.csv": "edited"})
    parser = ArgumentParser()
    import_.configure(parser)
    assert import_.run(parser.parse_args(["cholec80", str(tmp_path), "--out", str(out), "--test", "2"])) == 0
    assert "no usable validation frames" in capsys.readouterr().err
    assert written(out)["video02_3.png"] == ({"grasper", "hook"}, "video02", "test")
    assert (tmp_path / "classes.csv").read_text() == mine
    second = out.read_text()
    assert import_.run(parser.parse_args(["cholec80", str(tmp_path), "--out", str(out), "--test", "1"])) == 0
    assert [(tmp_path / f"frames.csv.bak{end}").read_text() for end in ("", "2")] == ["edited", second]


@pytest.mark.parametrize(
    ("format", "source", "agreement"), [("voc", "m2cai16", 1), ("cholec80", "formats/cholec80", 0.99)]
)
def test_real_imports_agree_with_the_frames_table(real_data, out, format, source, agreement):
    import_dataset(format, real_data / source, out, real_data / "m2cai16" / "JPEGImages")
    imported, expected = written(out), written(real_data / "m2cai16" / "frames.csv")
    assert imported.keys() == expected.keys()
    assert np.mean([imported[name][0] == expected[name][0] for name in expected]) >= agreement


def test_real_cholect50_labels(real_data, tmp_path, out):
    touch(tmp_path, [f"VID13/{n:06}.png" for n in range(982)] + [f"VID73/{n:06}.png" for n in range(1356)])
    frames = import_dataset("cholect50", real_data / "formats" / "cholect50", out, tmp_path).frames
    assert [frames.videos.count(video) for video in ("VID13", "VID73")] == [982, 160]
    assert written(out)["000271.png"][:2] == ({"grasper", "hook"}, "VID13")


@pytest.mark.parametrize("seed", range(5))
def test_the_only_video_of_a_seen_class_is_drawn_for_training(seed):
    videos = np.repeat(range(20), 20)
    labels = np.random.default_rng(0).random((400, 9)) < 0.3
    labels[:, 4:] &= videos[:, None] == range(5)
    groups = ["s1", "s2", *["seen"] * 7]
    splits = draw_splits(videos.astype(str).tolist(), labels, groups, ["train", "val", "test"], seed)
    assert set(splits[videos < 5]) == {"train"} and len(set(splits)) == 3
