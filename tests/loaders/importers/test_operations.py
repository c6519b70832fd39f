"""An import keeps each operation in one split, and refuses labels that it cannot place."""

import itertools
import json
import re
from fractions import Fraction

import numpy as np
import pytest
from label_files import imported, labels_of, put, splits_of, tool_file, tools_at, touch
from pictures import needs_av, save_video
from tiny import read_csv

from endoshot.engine.cli import main
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns, import_dataset
from endoshot.loaders.importers.known_classes import without_lone_classes
from endoshot.loaders.tables.classes import GROUPS, Classes, read_classes
from endoshot.loaders.tables.frames import read_frames


def table_of(folder, paths):
    put(folder, {"labels.csv": "\n".join(["file,labels", *(f"{path},Grasper|Hook" for path in paths)])})
    return folder / "labels.csv"


def grouped(rows):
    """The files of each video, which must lie in one split."""
    files = {}
    for path, (_, video, split) in rows.items():
        files.setdefault((video, split), set()).add(path.partition("#")[0])
    assert len(files) == len({video for video, _ in files})
    return sorted(map(sorted, files.values()))


@pytest.mark.parametrize(
    "layout",
    [
        ["case_00{0}/case_00{0}_video_part_001.mp4", "case_00{0}/case_00{0}_video_part_002.mp4"],
        ["P00{0}/ch1_video_01.mp4", "P00{0}/ch1_video_02.mp4"],
        ["{1}/ch1_video_01.mp4", "{1}/ch1_video_02.mp4"],
        ["{1}/part1.mp4", "{1}/part2.mp4"],
        ["{1}_part1.mp4", "{1}_part2.mp4"],
        ["left/{1}.mp4", "right/{1}.mp4"],
        ["video0{0}_a.mp4", "video0{0}_b.mp4"],
        ["P00{0}/video01/1.png", "P00{0}/video02/1.png"],
        ["P{0}/video{0}1/1.png", "P{0}/video{0}2/1.png"],
        ["P1/video0{0}/1.png", "P2/video0{0}/2.png"],
        ["video{0}1/patient{0}/1.png", "video{0}2/patient{0}/1.png"],
        ["batch1/patient{0}_0001.png", "batch2/Patient_0{0}_0002.png"],
        ["seg8k_video0{0}_000001.png", "t50_VID0{0}_000002.png"],
        ["t80_VID0{0}_000001.png", "t50_VID0{0}_000001.png"],
        ["frame0001_case0{0}_cam1.png", "frame0002_case0{0}_cam1.png"],
        ["113d38b1-video0{0}_000001.png", "fa3d38c2-video0{0}_000001.png"],
        ["left_case0{0}_1.png", "right_case0{0}_1.png"],
        ["frame0_case0{0}.png", "frame1_case0{0}.png"],
        ["video0{0}/v1/1.png", "video0{0}/v2/2.png"],
        ["v1_video0{0}_1.png", "v2_video0{0}_2.png"],
        ["video0{0}/1_v1.png", "video0{0}/2_v2.png"],
        ["v{0}_1_a9v27k.png", "v{0}/2_b3v51x.png"],
        ["video0{0}/a9v27k.png", "video0{0}/v51x3b.png"],
        ["video0{0}/e2op8x.png", "video0{0}/p94lhj.png"],
        ["video0{0}/a9v27k/1.png", "video0{0}/b3v51x/1.png"],
        ["video0{0}/a9v27k_1.png", "b3v51x_video0{0}_2.png"],
        ["video0{0}/ab-v27k3_c/1.png", "video0{0}/v51x-9_2.png"],
        ["video0{0}/k3x9v_1.png", "video0{0}/q7w2v_2.png"],
        ["video0{0}/video_1fps/1.png", "video0{0}/video_25fps/2.png"],
        ["v2/v0{0}a/1.png", "v0{0}b/1.png"],
        ["P0{0}a.png", "P0{0}b.png"],
        ["v2/video0{0}f0001.png", "x_video0{0}b.png"],
        ["v0{0}f0001.png", "x_v0{0}f0002.png"],
        ["v{0}/export_v1/1.png", "v{0}/export_v2/2.png"],
    ],
    ids=lambda layout: layout[0],
)
def test_an_operation_s_files_are_one_video(tmp_path, out, layout):
    operations = [
        sorted(name.format(*one) for name in layout)
        for one in enumerate(("adams", "brown", "clark", "davis"))
    ]
    paths = [path for own in operations for path in own]
    touch(tmp_path, paths)
    for path in paths:
        if path.endswith(".mp4"):
            pytest.importorskip("av")
            save_video(tmp_path / path, 1)
    has_two_videos = layout[0] == "P{0}/video{0}1/1.png"  # which keep their names, beside their patient
    rows, _, _ = imported("table", table_of(tmp_path, paths), out, as_patients=has_two_videos)
    assert grouped(rows) == operations
    assert set(splits_of(rows).values()) == {"train", "val", "test"}


@pytest.mark.parametrize("layout", ["video0{}/P0{}/1.png", "all/video0{}/op{}_1.png"])
def test_a_case_that_recurs_within_videos_may_be_a_phase(tmp_path, out, layout):
    paths = [layout.format(video, phase) for video in range(4) for phase in range(3)]
    touch(tmp_path, paths)
    with pytest.raises(InputError, match=r"lies within video00, and both names recur.*--video-pattern"):
        imported("table", table_of(tmp_path, paths), out)
    rows, _, _ = imported("table", table_of(tmp_path, paths), out, video_pattern=r"video_?\d+")
    assert grouped(rows) == [paths[at : at + 3] for at in range(0, 12, 3)]


def test_a_source_s_split_that_parts_two_spellings_is_drawn_anew(tmp_path, out):
    names = [f"train/seg8k_video0{n}_1" for n in range(4)] + [f"test/t50_VID0{n}_2" for n in range(4)]
    put(tmp_path, {f"{name}.json": json.dumps({"shapes": [{"label": "hook"}]}) for name in names})
    touch(tmp_path, [f"{name}.png" for name in names])
    rows, said, _ = imported("labelme", tmp_path, out)
    assert list(map(len, grouped(rows))) == [2] * 4
    assert "video00 is VID00" in said and "4 video(s) in more than one split" in said
    rows, _, _ = imported("labelme", tmp_path, out, lists={"test": ["video03"], "val": ["2"]})
    assert [path for path, split in splits_of(rows).items() if split == "test"] == [
        "test/t50_VID03_2.png",
        "train/seg8k_video03_1.png",
    ]


def test_a_source_s_test_videos_stay_if_only_its_validation_split_tears(tmp_path, out):
    lines = [
        f"video{n}_{i}.png,a,{'test' if n > 5 else ('train', 'val')[i]}" for n in range(8) for i in (0, 1)
    ]
    put(tmp_path, {"a.csv": "\n".join(["path,labels,split", *lines])})
    rows, said, _ = imported("table", tmp_path, out)
    assert len(grouped(rows)) == 8 and "is used only for test" in said
    assert {video for _, video, split in rows.values() if split == "test"} == {"video6", "video7"}
    assert set(splits_of(rows).values()) == {"train", "val", "test"}


def test_frames_of_unknown_videos_are_drawn_only_if_they_are_independent(tmp_path, out):
    unknown, known = [f"{n}.png" for n in range(20)], [f"video0{n}_1.png" for n in range(4)]
    touch(tmp_path, unknown + known)
    source = table_of(tmp_path, unknown + known)
    rows, said, _ = imported("table", source, out)
    assert set(splits_of(rows).values()) == {"train"} and len(rows) == 24
    assert "20 frames name no video, so no val or test split is drawn" in said
    rows, _, _ = imported("table", source, out, lists={"val": ["1"], "test": ["2"]})
    assert splits_of(rows) == dict(zip(known, ("train", "val", "test", "train"), strict=True))
    assert main(["import", "table", str(source), "--out", str(out), "--independent-frames"]) == 0
    assert {line.split(",")[-1] for line in out.read_text().splitlines()[1:21]} == {"train", "val", "test"}


@pytest.mark.parametrize("layout", ["export_v{}/{}.png", "tools.v{}i.coco/{}.png", "image{1}_v{0}.png"])
def test_versions_are_not_split_as_if_they_were_videos(tmp_path, out, layout):
    paths = [layout.format(version, number) for version in range(1, 5) for number in range(3)]
    touch(tmp_path, paths)
    rows, said, _ = imported("table", table_of(tmp_path, paths), out)
    assert {row[1:] for row in rows.values()} == {("", "train")} and "12 frames name no video" in said


@pytest.mark.parametrize("name", ["{}_a9v27k", "{}_v27k9a", "{}_jpg.rf.Qx3V27kLm", "k{}v27a"])
def test_a_hash_names_no_video_and_so_tears_no_split(tmp_path, out, name):
    want = {f"{name.format(i)}.png": split for i, split in enumerate(("train", "val", "test"))}
    put(tmp_path, {"a.csv": "\n".join(["path,split,labels", *(f"{a},{b},Hook" for a, b in want.items())])})
    rows, _, _ = imported("table", tmp_path, out)
    assert {path: row[1:] for path, row in rows.items()} == {path: ("", one) for path, one in want.items()}


def by_number(format, folder, out, layout, **given):
    """Imports four images for the labels of videos 1, 2 and 27. Returns (what it gave, what video 1 has)."""
    videos, paths = ("video01", "video02", "video27"), [layout.format(n) for n in range(4)]
    touch(folder, paths)
    if format == "cholec80":
        put(folder, {f"{video}-tool.txt": tool_file(4) for video in videos})
        labels, options = map(tools_at, range(4)), {}
    else:
        rows = [f"{video},{frame},{int(video == 'video01')}" for video in videos for frame in range(4)]
        put(folder, {"labels.csv": "\n".join(["video,frame,Hook", *rows])})
        labels, options = [{"Hook"}] * 4, {"numbering": "frame", "every": 1}
    want = {path: (own, "video01", "train") for path, own in zip(paths, labels, strict=True)}
    return imported(format, folder, out, **options, **given)[0], want


@pytest.mark.parametrize("format", ["cholec80", "table"])
@pytest.mark.parametrize(
    "layout",
    [
        "video01/v2/{}.png",
        "video01/a9v27k/{}.png",
        "video01/a9v27k_{}.png",
        "video01/002/{}.png",
        "VID01/27/frame_{}.png",
        "002/video01/{}.png",
        "video01/2_{}.png",
        "video01/2_left/{}.png",
        "video01/export_v2/{}.png",
        "01/a9v27k/{}.png",
        "99/01/{}.png",
        "2fps/01/{}.png",
        "video_2fps/01/{}.png",
        "video01/video_2fps/{}.png",
        "fold_2/01/{}.png",
        "Cholec80 (2)/01/cam2/{}.png",
        "frames_2024-02-27/01/27x27/{}.png",
        "01/op_{}.png",
        "01/2021-03-04_10-02-27_{}.png",
        "case27/video01/{}.png",
        "case01/01/{}.png",
        "2/v01/export_v2/{}.png",
        "2024/v1/{}.png",
    ],
)
def test_images_do_not_take_the_labels_of_a_video_whose_number_is_in_their_path(
    tmp_path, out, format, layout
):
    got, want = by_number(format, tmp_path, out, layout)
    assert got == want


@pytest.mark.parametrize("layout", ["v2_video01/{}.png", "v2_video01_{}.png", "a9v27k_video01_{}.png"])
def test_a_video_s_name_may_follow_a_version_or_a_hash(tmp_path, out, layout):
    got, want = by_number("cholec80", tmp_path, out, layout)
    assert got == want


@pytest.mark.parametrize(
    ("format", "layout", "cause"),
    [
        ("cholec80", "01/v2/{}.png", "cannot tell whether 01 or v2 is its video"),
        ("table", "01/v2/{}.png", "cannot tell whether 01 or v2 is its video"),
        ("cholec80", "v2/01/{}.png", "cannot tell whether v2 or 01 is its video"),
        ("cholec80", "27/1/{}.png", "cannot tell whether 27 or 1 is its video"),
        ("table", "27/1/{}.png", "cannot tell whether 27 or 1 is its video"),
        ("table", "27/1_{}.png", "cannot tell whether 27 or 1 is its video"),
        ("cholec80", "1/27_{}.png", "cannot tell whether 27_ or 1 is its video"),
        ("table", "v2/27_frames/{}.png", "cannot tell whether 27_frames or v2 is its video"),
        (
            "cholec80",
            "video01-40/27_frames/{}.png",
            "cannot tell whether 27_frames or video01-40 is its video",
        ),
        ("cholec80", "export_v2/{}.png", "no image or video here belongs to a label"),
        ("cholec80", "v27/001/{}.png", "cannot tell whether v27 or 001 is its video"),
        ("table", "v27/001/{}.png", "cannot tell whether v27 or 001 is its video"),
        ("cholec80", "video27_frames/1/{}.png", "cannot tell whether video27_frames or 1 is its video"),
        ("table", "1/video27_frames/{}.png", "cannot tell whether video27_frames or 1 is its video"),
        ("cholec80", "video05/001/{}.png", "no image or video here belongs to a label"),
        ("table", "video05/001/{}.png", "no image or video here belongs to a label"),
    ],
)
def test_images_that_may_be_another_video_s_are_refused(tmp_path, out, format, layout, cause):
    with pytest.raises(InputError, match=cause):
        by_number(format, tmp_path, out, layout)


@pytest.mark.parametrize("format", ["cholec80", "table"])
@pytest.mark.parametrize("layout", ["@/1/{}.png", "v1/@/{}.png", "1/@_{}.png"])
@pytest.mark.parametrize(
    "name",
    ["case27", "frames_27", "27frames", "27a", "smith 027", "run27", "cholec27", "op_2024_27", "export_v2"],
)
def test_a_number_within_a_name_may_be_the_video(tmp_path, out, format, layout, name):
    with pytest.raises(InputError, match=f"whether ({name}_? or v?1|1 or {name}_) is its video"):
        by_number(format, tmp_path, out, layout.replace("@", name))


@pytest.mark.parametrize("format", ["cholec80", "table"])
@pytest.mark.parametrize("name", ["case27", "frames_27", "export_v2"])
def test_the_folder_given_as_the_images_may_be_the_video(tmp_path, out, format, name):
    with pytest.raises(InputError, match=f"cannot tell whether {name} or 1 is its video"):
        by_number(format, tmp_path, out, name + "/1/{}.png", images=tmp_path / name)


@pytest.mark.parametrize("format", ["cholec80", "table"])
def test_a_folder_with_the_images_of_all_videos_is_none_of_them(tmp_path, out, format):
    touch(tmp_path, [f"export_v2/{video}/{n}.png" for video in ("02", "27") for n in range(4)])
    got, want = by_number(format, tmp_path, out, "export_v2/01/{}.png", images=tmp_path / "export_v2")
    assert {path: row[:2] for path, row in got.items() if "/01/" in path} == {
        path: row[:2] for path, row in want.items()
    }


def test_a_bare_number_does_not_outrank_a_labelled_name(tmp_path, out):
    put(tmp_path, {"labels.csv": "video,frame,Hook\nsmith,0,1\n1,0,0"})
    touch(tmp_path, ["smith/1/0.png"])
    with pytest.raises(InputError, match="cannot tell whether smith or 1 is its video"):
        imported("table", tmp_path, out, numbering="frame")


def test_a_video_offset_hides_no_doubt(tmp_path, out):
    with pytest.raises(InputError, match="cannot tell whether 26 or 1 is its video"):
        by_number("cholec80", tmp_path, out, "26/1/{}.png", video_offset=1)


@pytest.mark.parametrize("format", ["cholec80", "table"])
@pytest.mark.parametrize("name", ["2", "v2", "02_raw", "export_2"])
def test_the_folder_of_a_whole_dataset_is_no_video(tmp_path, format, name):
    named, unnamed = tmp_path / "named" / name, tmp_path / "unnamed" / name
    got, want = by_number(format, named, named / "frames.csv", "01/{}.png")
    assert got == want
    with pytest.raises(InputError, match="no image or video here belongs to a label"):
        by_number(format, unnamed, unnamed / "frames.csv", "frames/{}.png")


@pytest.mark.parametrize("name", ["smith", "video01", "case01"])
def test_a_video_s_folder_may_hold_the_labels_of_all(tmp_path, name):
    put(tmp_path / name, {"labels.csv": f"video,frame,Hook\n{name},0,1\nvideo02,0,0"})
    touch(tmp_path / name, ["0.png"])
    rows, _, _ = imported("table", tmp_path / name, tmp_path / name / "frames.csv", numbering="frame")
    assert rows == {"0.png": ({"Hook"}, name, "train")}


@needs_av
@pytest.mark.parametrize("format", ["cholec80", "table"])
def test_a_numbered_recording_belongs_to_its_folder_s_video(tmp_path, out, format):
    put(tmp_path, {f"video0{n}-tool.txt": tool_file(2) for n in (1, 2)})
    put(tmp_path, {"labels.csv": "video,frame,Hook\nvideo01,0,0\nvideo02,0,1"})
    (tmp_path / "video02").mkdir()
    save_video(tmp_path / "video02/1.mp4", 50, rate=25)
    assert imported(format, tmp_path, out)[0]["video02/1.mp4#0"][:2] == (
        tools_at(0) if format == "cholec80" else {"Hook"},
        "video02",
    )
    (tmp_path / "video02").rename(tmp_path / "02")
    with pytest.raises(InputError, match="cannot tell whether 02 or 1 is its video"):
        imported(format, tmp_path, out)


@needs_av
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("data", "video01/v2.json"),
        ("data", "video01/v2/a.json"),
        ("data", "video01/2/a.json"),
        ("data", "video01/2.json"),
        ("2", "video01.json"),
        ("v2", "01.json"),
    ],
)
def test_a_label_file_does_not_go_to_a_video_whose_number_is_in_its_path(tmp_path, name, file):
    folder = tmp_path / name
    content = {
        "images": [{"id": n, "file_name": f"frame_{n:06}.PNG"} for n in range(2)],
        "categories": [{"id": 1, "name": "hook"}],
        "annotations": [{"image_id": 1, "category_id": 1}],
    }
    put(folder, {file: json.dumps(content)})
    for video in ("video01", "video02"):
        save_video(folder / f"{video}.mp4", 2)
    assert labels_of(imported("coco", folder, folder / "frames.csv")[0]) == {
        "video01.mp4#0": set(),
        "video01.mp4#1": {"hook"},
    }


@pytest.mark.parametrize("images", [[], ["a.png"]])
def test_an_image_with_two_rows_is_refused_even_if_no_image_is_there(tmp_path, out, images):
    put(tmp_path, {"labels.csv": "file,Grasper,Hook\na.png,1,0\nb.png,0,1\na.png,0,1\n"})
    touch(tmp_path, images)
    with pytest.raises(InputError, match=r"row 4: .*a\.png already has labels in .*row 2"):
        import_dataset("table", tmp_path / "labels.csv", out)
    assert not out.exists()


@needs_av
def test_surgtoolloc_s_neighbouring_clips_stay_together_and_lose_their_bar(tmp_path, out):
    tools = [f"{n},clip_{n:06},[{('stapler', 'needle driver')[n // 4 % 2]}]" for n in range(44)]
    put(tmp_path, {"labels.csv": "\n".join([",clip_name,tools_present", *tools])})
    save_video(tmp_path / "clip_000000.mp4", 1)
    for n in range(1, 44):
        (tmp_path / f"clip_{n:06}.mp4").write_bytes((tmp_path / "clip_000000.mp4").read_bytes())
    assert grouped(imported("surgtoolloc", tmp_path, out)[0]) == [
        [f"clip_{n:06}.mp4" for n in range(start, start + 4)] for start in range(0, 44, 4)
    ]
    assert {row["crop"] for row in read_csv(out)} == {"bottom=15%"}
    for given, written in (("Top 5 %", "top=5%"), ("none", None)):
        assert main(["import", "surgtoolloc", str(tmp_path), "--out", str(out), "--crop", given]) == 0
        assert {row.get("crop") for row in read_csv(out)} == {written}


@needs_av
@pytest.mark.parametrize(
    ("format", "files", "frames", "kept"),
    [
        ("cholec80", {"video01-tool.txt": tool_file(4)}, 30, {0: tools_at(0), 25: tools_at(1)}),
        ("table", {"a.csv": "path,frame,labels\nvideo01.mp4,0,a\nvideo01.mp4,75,b"}, 30, {0: {"a"}}),
        ("heichole", {"video01_Annotation_Instrument.csv": "0" + ",0" * 21}, 100, {0: set()}),
    ],
)
def test_a_video_that_does_not_end_with_its_labels_is_refused(tmp_path, out, format, files, frames, kept):
    put(tmp_path, files)
    save_video(tmp_path / "video01.mp4", frames, rate=25)
    with pytest.raises(InputError, match=f"video01.mp4: has {frames} frames.*every label is shifted"):
        import_dataset(format, tmp_path, out)
    rows, _, _ = imported(format, tmp_path, out, numbering="frame")
    assert labels_of(rows) == {f"video01.mp4#{frame}": labels for frame, labels in kept.items()}


@pytest.mark.parametrize("cell", ["[1, 0, 0]", "[1 0 0]", "[1. 0. 0.]", "0|1", "[True, False]", "010"])
def test_vectors_of_flags_are_no_names(tmp_path, out, cell):
    put(tmp_path, {"a.csv": f'path,labels\na.png,\nb.png,"{cell}"'})
    with pytest.raises(
        InputError, match=r"a.csv, row 3: .* is a vector of 0 and 1, not a list of class names"
    ):
        import_dataset("table", tmp_path, out)


def test_numbers_may_still_name_classes(tmp_path, out):
    put(tmp_path, {"a.csv": 'path,labels\na.png,"[0, 1]"\nb.png,[2]'})
    assert labels_of(imported("table", tmp_path, out)[0]) == {"a.png": {"0", "1"}, "b.png": {"2"}}


def test_the_missing_cells_of_a_short_row_are_no_blanks(tmp_path, out):
    put(tmp_path, {"a.csv": "path,hook,bag,note\na.png,1,\nb.png,1"})
    with pytest.raises(
        InputError, match=r"a.csv, row 3: has 2 of the header's 4 cells, and none for 'bag'[^(]*$"
    ):
        import_dataset("table", tmp_path, out, columns=Columns(classes=["hook", "bag"], blank="absent"))


@needs_av
@pytest.mark.parametrize(
    "text",
    [
        "file\tlabels\tStart (s)\tStop (s)\nop.mp4\thook\t0.5\t2.5\nop.mp4\tbag\t2\t3\nop.mp4\thook\t3.9\t5",
        "file;labels;From;To\nop;hook;0,5;00:02,5\nop;bag;0:00:02;0:00:03\nop;hook;3,9;5",
        "video,startFrame,endFrame,hook,bag\nop,5,20,1,0\nop,20,29,0,1\nop,40,40,1,0",
        "file,labels,start_ms,end_ms\nop.mp4,hook,500,2500\nop.mp4,bag,2000,3000\nop.mp4,hook,3900,5000",
        "file,labels,Start (mins),End (mins)\nop,hook,0.01,0.04\nop,bag,0.03,0.05\nop,hook,0.065,0.08",
        "video,startframe,endframe,hook,bag\nop,5,20,1,0\nop,20,29,0,1\nop,40,40,1,0",
        "file,labels,Begin Time - hh:mm:ss.ms,End Time - hh:mm:ss.ms\n"  # ELAN's
        "op,hook,00:00:00.500,00:00:02.500\nop,bag,00:00:02.000,00:00:03.000\nop,hook,00:00:03.900,00:00:05.000",
    ],
)
def test_an_interval_labels_its_own_frames(tmp_path, out, text):
    put(tmp_path, {"events.csv": text})
    save_video(tmp_path / "op.mp4", 50, rate=10)
    shown = [set(), {"hook"}, {"hook", "bag"}, set(), {"hook"}]
    assert labels_of(imported("table", tmp_path, out)[0]) == {
        f"op.mp4#{10 * second}": labels for second, labels in enumerate(shown)
    }


@needs_av
def test_a_skipped_interval_s_frames_are_left_out_and_a_thumbnail_takes_no_interval(tmp_path, out):
    put(tmp_path, {"events.csv": "file,start,end,hook\nop,0,1,1\nop,1,3,-1", "op.jpg": "x"})
    save_video(tmp_path / "op.mp4", 40, rate=10)
    rows, _, _ = imported("table", tmp_path, out, columns=Columns(minus_one="skip"))
    assert labels_of(rows) == {"op.mp4#0": {"hook"}, "op.mp4#30": set()}


@needs_av
def test_an_interval_that_is_not_kept_is_left_out_and_so_is_a_video_without_another(tmp_path, out):
    faulty = "op,,,,0\nop,3,2,1,0\nbad,0,99,1,0\ngone,0,1,1,0"
    put(tmp_path, {"events.csv": f"file,start,end,hook,ok\nop,0,1,1,1\nop,1,3,1,0\n{faulty}"})
    for name in ("op.mp4", "bad.mp4"):
        save_video(tmp_path / name, 40, rate=10)
    rows, said, _ = imported("table", tmp_path, out, columns=Columns(keep="ok"))
    assert labels_of(rows) == {"op.mp4#0": {"hook"}, "op.mp4#30": set()} and "gone" not in said


def test_intervals_go_by_timestamps_where_the_rate_varies(tmp_path, out):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "op.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=16, height=16)
        for tenth in (*range(20), 20, 30):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    put(tmp_path, {"events.csv": "file,labels,start,end\nop.mp4,hook,1.5,2.5"})
    assert labels_of(imported("table", tmp_path, out)[0]) == {
        "op.mp4#0": set(),
        "op.mp4#10": set(),
        "op.mp4#20": {"hook"},
        "op.mp4#21": set(),
    }


@needs_av
def test_one_frame_a_second_goes_by_timestamps(tmp_path, out):
    save_video(tmp_path / "train01.mkv", 24, times=[*range(20), 20, 25, 30, 40], rate=10, b_frames=0)
    dense = "\n".join(["Frame,hook", *(f"{n},1" for n in range(1, 25))])
    put(tmp_path, {"clips.csv": "file,labels\ntrain01.mkv,hook", "train01.csv": dense})
    for format, source in (("table", "clips.csv"), ("cataracts", "train01.csv")):
        rows, _, _ = imported(format, tmp_path / source, out)
        assert list(rows) == [f"train01.mkv#{frame}" for frame in (0, 10, 20, 22, 23)]


@needs_av
@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("time,status", "1.5,START", "would go to all of op.mp4, though the table has times in 'time'"),
        ("start,duration", "1,2", "times in 'start'"),
        ("start,end", "10,40", "the interval ends after op.mp4"),
        ("start,end", "2,1", "before its start"),
        ("start,end", "1,", "column 'end' holds '', not a time"),
        ("start_frame,end_frame", "1,1.000", "not a whole number"),
    ],
)
def test_times_that_give_no_interval_are_refused(tmp_path, out, header, cells, cause):
    put(tmp_path, {"events.csv": f"file,labels,{header}\nop.mp4,hook,{cells}"})
    save_video(tmp_path / "op.mp4", 50, rate=10)
    with pytest.raises(InputError, match=f"events.csv, row 2: .*{cause}"):
        import_dataset("table", tmp_path, out)


def test_images_may_have_classes_called_start_and_end(tmp_path, out):
    put(tmp_path, {"a.csv": "path,start,end\na.png,1,0"})
    assert labels_of(imported("table", tmp_path, out)[0]) == {"a.png": {"start"}}


def test_a_split_that_was_never_labelled_is_left_out(tmp_path, out):
    def coco(name, annotations):
        images, categories = [{"id": 1, "file_name": name}], [{"id": 1, "name": "hook"}]
        return json.dumps({"images": images, "categories": categories, "annotations": annotations})

    put(tmp_path, {"classes.txt": "hook", "train/a.txt": "0 0 0 1 1", "test.json": coco("b.png", [])})
    put(tmp_path, {"train.json": coco("a.png", [{"image_id": 1, "category_id": 1}])})
    touch(tmp_path, ["train/a.png", "test/b.png"])
    for format in ("coco", "yolo"):
        rows, said, _ = imported(format, tmp_path, out)
        assert list(rows) == ["train/a.png"] and "left out the 1 images" in said


def test_no_draft_has_a_group_of_one(tmp_path, out):
    for count in range(2, 7):
        for groups in itertools.product(GROUPS, repeat=count):
            now = without_lone_classes(Classes(("",) * count, groups, ("",) * count)).groups
            assert "seen" in now and 1 not in map(now.count, GROUPS)
            assert now == groups or "seen" not in groups or 1 in map(groups.count, GROUPS)
    put(tmp_path, {"a.csv": "path,labels\na.png,grasper|bipolar|hook|scissors|clipper|irrigator"})
    assert import_dataset("table", tmp_path, out).classes.groups == (
        "seen",
        "seen",
        "seen",
        "s2",
        "seen",
        "s2",
    )


def test_a_video_pattern_finds_the_frame_s_own_video_wherever_the_dataset_lies(tmp_path, out):
    paths = [f"case{n}_0.png" for n in range(4)]
    touch(tmp_path / "case99_export", paths)
    rows, _, _ = imported(
        "table", table_of(tmp_path / "case99_export", paths), out, video_pattern=r"(case\d+)_"
    )
    assert [video for _, video, _ in rows.values()] == ["case0", "case1", "case2", "case3"]


def test_a_single_name_is_a_list_of_one_and_an_unknown_split_is_refused(tmp_path, out):
    source = table_of(tmp_path, [f"video{n}_0.png" for n in (1, 2, 3, 12)])
    rows, _, _ = imported("table", source, out, lists={"test": "12", "val": 3})
    assert list(splits_of(rows).values()) == ["train", "train", "val", "test"]
    with pytest.raises(InputError, match="unknown split 'valid'"):
        import_dataset("table", source, out, lists={"valid": [3]})


def by_patient(rows, patient_of):
    """Whether the videos are exactly the patients."""
    patients = {}
    for path in rows:
        patients.setdefault(patient_of(path), set()).add(path.partition("#")[0])
    return len(patients) == 4 and grouped(rows) == sorted(map(sorted, patients.values()))


RECORDINGS = [f"P00{case}/video{case}{part}" for case in range(1, 5) for part in (1, 2)]


def test_a_table_for_each_recording_keeps_a_case_together(tmp_path, out):
    touch(tmp_path, [f"{name}/{frame}.png" for name in RECORDINGS for frame in (0, 1)])
    put(tmp_path, {f"{name}.csv": "frame,labels\n0,Hook\n1,Grasper" for name in RECORDINGS})
    rows, _, _ = imported("table", tmp_path, out, numbering="frame", as_patients=True)
    assert by_patient(rows, lambda path: path[:4])


@pytest.mark.parametrize(
    "header", ["patient", "video,patient", "video,patient_id", "SubjectID", "video,Patient No"]
)
def test_a_column_of_patients_keeps_their_videos_together(tmp_path, out, header):
    touch(tmp_path, paths := [f"video0{n}/1.png" for n in range(8)])
    cells = ([path[:7], "ABCD"[n // 2]][-1 - header.count(",") :] for n, path in enumerate(paths))
    lines = (",".join([path, "Hook|Grasper", *own]) for path, own in zip(paths, cells, strict=True))
    put(tmp_path, {"labels.csv": "\n".join([f"file,labels,{header}", *lines])})
    rows, _, _ = imported("table", tmp_path / "labels.csv", out, as_patients=header != "patient")
    assert by_patient(rows, lambda path: int(path[6]) // 2)


@pytest.mark.parametrize(
    ("cells", "right"),
    [
        ("abcdefgh", list("abcdefgh")),
        ("12121212", [f"{p}/{n}" for p in "ABCD" for n in (1, 2)]),
        ("12121213", ["A/1", "A/2", "B/1", "B/2", "C/1", "C/2", "D/1", "D/3"]),
        ("1x2x3x45", ["1", "A/x", "2", "B/x", "3", "C/x", "4", "5"]),
    ],
)
def test_a_patient_s_videos_stay_apart_in_the_table(tmp_path, out, cells, right):
    touch(tmp_path, [f"{n}.png" for n in range(8)])
    lines = (f"{n}.png,7,Hook|Grasper,{video},{'ABCD'[n // 2]}" for n, video in enumerate(cells))
    put(tmp_path, {"labels.csv": "\n".join(["file,frame,labels,video,patient", *lines])})
    for source in (tmp_path / "labels.csv", out):
        import_dataset("table", source, written := out.with_name("again.csv") if source == out else out)
        rows = read_csv(written)
        assert [row["video"] for row in rows] == right
        assert [row["patient"] for row in rows] == list("AABBCCDD")
        assert len({(row["patient"], row["split"]) for row in rows}) == 4


@pytest.mark.parametrize("column", ["patient", "subject_id"])
@pytest.mark.parametrize("cell", ["", "anonymous"])
def test_an_emptied_column_of_patients_does_not_hide_another(tmp_path, out, cell, column):
    touch(tmp_path, [f"{n}.png" for n in range(8)])
    lines = (f"{n}.png,Hook|Grasper,v{n},{cell},{'ABCD'[n // 2]}" for n in range(8))
    put(tmp_path, {"labels.csv": "\n".join([f"path,labels,video,patient_id,{column}", *lines])})
    import_dataset("table", tmp_path / "labels.csv", out)
    classes = read_classes(out.with_name("classes.csv"))
    for table in (tmp_path / "labels.csv", out):
        assert read_frames(table, classes, with_splits=False).patients == list("AABBCCDD")


def subjects_table(folder, video, subject, column="subject_id"):
    fields = [{"n": n, "video": n // 2, "part": n % 2} for n in range(12)]
    touch(folder, ["video0{video}/{n}.png".format(**own) for own in fields])
    lines = (f"video0{{video}}/{{n}}.png,Hook|Grasper,{video},{subject}".format(**own) for own in fields)
    put(folder, {"labels.csv": "\n".join([f"file,labels,video,{column}", *lines])})
    return folder / "labels.csv"


@pytest.mark.parametrize("video", ["", "video0{video}", "video0{video}_part{part}"])
def test_a_subject_that_divides_a_video_is_refused_and_a_lone_one_changes_nothing(tmp_path, out, video):
    for subject in ("{n}", "{part}"):
        with pytest.raises(InputError, match="column 'subject_id' has several values for 'video00"):
            import_dataset("table", subjects_table(tmp_path, video, subject), out)
    import_dataset("table", subjects_table(tmp_path, video, "{n}", "remark"), out)
    renamed = read_csv(out)
    assert len({(row["video"], row["split"]) for row in renamed}) == 6
    for subject in ("study", "NA"):
        import_dataset("table", subjects_table(tmp_path, video, subject), out)
        assert read_csv(out) == renamed


def test_a_subject_never_divides_a_patient_s_folder(tmp_path, out):
    def patients(cells):
        lines = (f"{path},Hook|Grasper,{cell}" for path, cell in zip(paths, cells, strict=True))
        put(tmp_path, {"labels.csv": "\n".join(["file,labels,subject_id", *lines])})
        import_dataset("table", tmp_path / "labels.csv", out)
        return " ".join(row["patient"] for row in read_csv(out))

    touch(tmp_path, paths := [f"P{1 + n // 2}/video0{n}/1.png" for n in range(8)])
    assert patients("a-b---c-") == "a a b b P3 P3 c c" and patients("aaaabbcc") == "a a a a b b c c"
    with pytest.raises(InputError, match="several values for 'P1'"):
        patients("abcdefgh")


def test_all_tables_of_a_folder_choose_the_column_of_patients(tmp_path, out):
    touch(tmp_path, [f"{n}.png" for n in range(8)])
    patients, rows = ["", *"ABBCCDD"], [f"{n}.png,Hook|Grasper,v{n},{n}" for n in range(8)]
    for n, patient in enumerate(patients):
        put(tmp_path, {f"v{n}.csv": f"file,labels,video,subject_id,patient_id\n{rows[n]},{patient}"})
    import_dataset("table", tmp_path, out)
    assert [row["patient"] for row in read_csv(out)] == patients
    for n, column in enumerate(["subject_id"] + ["remark"] * 7):
        put(tmp_path, {f"v{n}.csv": f"file,labels,video,{column}\n{rows[n]}"})
    import_dataset("table", tmp_path, out)
    assert [row["video"] for row in read_csv(out)] == [f"v{n}" for n in range(8)]


@pytest.mark.parametrize("column", ["patient_id", "PatientID"])
@pytest.mark.parametrize("role", ["fold", "video"])
def test_the_patients_may_be_the_folds_or_the_videos_too(tmp_path, out, role, column):
    patients = [f"H1_PT{n // 2}" for n in range(8)]
    table = patients_table(tmp_path, [f"v{n},{one}" for n, one in enumerate(patients)])
    import_dataset("table", table, out, columns=Columns(**{role: column}))
    rows = read_csv(out)
    assert [row["patient"] for row in rows] == [row[role] for row in rows] == patients
    assert len({(row["patient"], row["split"]) for row in rows}) == 4


@pytest.mark.parametrize("column", ["PatientID", "Split", "Video"])
def test_the_column_of_paths_has_no_second_use(tmp_path, out, column):
    touch(tmp_path, [f"video0{n // 2}/x{n}.png" for n in range(12)])
    put(tmp_path, {"labels.csv": "\n".join([f"{column},labels", *(f"x{n},Hook|Grasper" for n in range(12))])})
    import_dataset("table", tmp_path / "labels.csv", out, columns=Columns(path=column))
    assert len({(row["video"], row["split"]) for row in read_csv(out)}) == 6


def patients_table(folder, cells, labels="Hook|Grasper"):
    touch(folder, [f"{n}.png" for n in range(len(cells))])
    lines = (f"{n}.png,{labels},{own}" for n, own in enumerate(cells))
    put(folder, {"labels.csv": "\n".join(["file,labels,video,patient_id", *lines])})
    return folder / "labels.csv"


@pytest.mark.parametrize("name", ["H1_PT{:03}", "01-PT-{:02}", "2023_pt{}"])
def test_patients_whose_names_end_like_a_part_keep_their_names(tmp_path, out, name):
    patients = [name.format(8 + n // 2) for n in range(8)]
    import_dataset("table", patients_table(tmp_path, [f"v{n},{one}" for n, one in enumerate(patients)]), out)
    rows = read_csv(out)
    assert [row["patient"] for row in rows] == patients
    assert len({(row["patient"], row["split"]) for row in rows}) == 4
    assert {row["split"] for row in rows} == {"train", "val", "test"}


@pytest.mark.parametrize("video", ["v{}", ""])
def test_a_listed_patient_takes_no_other_of_its_centre_along(tmp_path, out, video):
    table = patients_table(tmp_path, [f"{video.format(n)},H1_PT{n // 2}" for n in range(8)])
    rows, _, _ = imported("table", table, out, lists={"val": ["H1_PT1"], "test": ["h1_pt03"]})
    assert list(splits_of(rows).values()) == np.repeat(["train", "val", "train", "test"], 2).tolist()


def test_numbers_stay_those_of_videos_if_few_names_recur(tmp_path, out):
    cells = [f"{video},{n + 1}" for n in range(4) for video in (f"video0{4 - n}", "extra")]
    rows, _, _ = imported(
        "table", patients_table(tmp_path, cells), out, lists={"val": ["video03"], "test": ["1-2"]}
    )
    assert list(splits_of(rows).values()) == np.repeat(["train", "val", "test", "test"], 2).tolist()


def test_a_video_whose_patient_is_written_two_ways_is_not_cut_in_two(tmp_path, out):
    cells = ["op1,1001", "op1,P1001", "op2,1001", "op3,1002", "op4,1003"]
    with pytest.raises(InputError, match="video op1 has the patients 1001 and P1001"):
        imported("table", patients_table(tmp_path, cells), out)


def test_a_patient_in_an_operation_s_first_row_holds_for_all_its_parts(tmp_path, out):
    cells = [f"op{n}_part{part},{'' if part > 1 else 'AABCD'[n]}" for n in range(5) for part in (1, 2)]
    import_dataset("table", patients_table(tmp_path, cells), out)
    rows = read_csv(out)
    assert [(row["video"], row["patient"]) for row in rows] == [
        (f"op{n // 2}", "AABCD"[n // 2]) for n in range(10)
    ]
    assert len({(row["patient"], row["split"]) for row in rows}) == 4


@pytest.mark.parametrize("videos", ["H1_PT1 H1_PT2 H2_PT1 H2_PT2", "1.mp4 1.mp4 1.mp4 own", "NA NA #N/A own"])
def test_videos_that_only_their_patients_tell_apart_stay_apart(tmp_path, out, videos):
    cells = [f"{video},MRN{n}" for n, video in enumerate(videos.split())]
    import_dataset("table", patients_table(tmp_path, cells), out)
    assert len({row["video"] for row in read_csv(out)}) == 4


def test_patients_whose_only_videos_have_one_name_are_split(tmp_path, out):
    rows, _, _ = imported("table", patients_table(tmp_path, [f"1,{one}" for one in "ABCD"]), out)
    assert [video for _, video, _ in rows.values()] == ["A/1", "B/1", "C/1", "D/1"]
    assert set(splits_of(rows).values()) == {"train", "val", "test"}


@pytest.mark.parametrize("column", ["patient", "Patient ID"])
def test_an_unknown_patient_names_no_video(tmp_path, out, column):
    touch(tmp_path, paths := [f"video0{n}/1.png" for n in range(4)])
    lines = (f"{path},Hook,{cell}" for path, cell in zip(paths, ["NA", "NA", "anonymous", "A"], strict=True))
    put(tmp_path, {"labels.csv": "\n".join([f"file,labels,{column}", *lines])})
    rows, _, _ = imported("table", tmp_path / "labels.csv", out)
    assert [video for _, video, _ in rows.values()] == ["video00", "video01", "video02", "A"]


@pytest.mark.parametrize("video", ["{}", "video{}"])
@pytest.mark.parametrize("listed", [["1-2"], ["P1", "P2"], ["P1/@", "P2/@"]])
def test_a_listed_number_is_the_patient_s_if_each_numbers_their_videos(tmp_path, out, video, listed):
    table = patients_table(tmp_path, [f"{video.format(n % 2 + 1)},P{n // 2 + 1}" for n in range(8)])
    lists = {"test": [one.replace("@", video.format(2)) for one in listed]}
    splits = splits_of(imported("table", table, out, lists=lists)[0])
    assert [split == "test" for split in splits.values()] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(("header", "columns"), [("video", Columns()), ("tape", Columns(video="tape"))])
def test_patients_are_found_among_0_1_columns_and_beside_a_named_video_column(tmp_path, out, header, columns):
    touch(tmp_path, [f"{n}.png" for n in range(8)])
    lines = (f"{n}.png,v{n},{n // 2},1,1" for n in range(8))
    put(tmp_path, {"labels.csv": "\n".join([f"file,{header},patient,Grasper,Hook", *lines])})
    rows, _, names = imported("table", tmp_path / "labels.csv", out, columns=columns, as_patients=True)
    assert names == ["Grasper", "Hook"] and by_patient(rows, lambda path: int(path[0]) // 2)


def test_a_column_patient_of_0_and_1_is_a_class(tmp_path, out):
    touch(tmp_path, [f"{n}.png" for n in range(4)])
    lines = (f"{n}.png,v{n},{cell},1" for n, cell in enumerate(["yes", "0", "-1", "0.5"]))
    put(tmp_path, {"labels.csv": "\n".join(["file,video,Patient,Hook", *lines])})
    rows, _, _ = imported(
        "table", tmp_path / "labels.csv", out, columns=Columns(minus_one="absent", half="absent")
    )
    assert [labels for labels, *_ in rows.values()] == [{"Patient", "Hook"}, *[{"Hook"}] * 3]


def test_patients_stay_whole_beside_a_class_of_that_name(tmp_path, out):
    table = patients_table(tmp_path, [f"{n % 2 + 1},{n // 2 + 1}" for n in range(8)], "Hook|Patient")
    assert by_patient(imported("table", table, out, as_patients=True)[0], lambda path: int(path[0]) // 2)
    assert [row["video"] for row in read_csv(out)][:3] == ["1/1", "1/2", "2/1"]


def test_the_only_known_patient_stays_whole(tmp_path, out):
    table = patients_table(tmp_path, [f"v{n},{'A' * (n < 4)}" for n in range(8)])
    rows = imported("table", table, out, as_patients=True)[0]
    assert grouped(rows)[0] == ["0.png", "1.png", "2.png", "3.png"] and len(grouped(rows)) == 5


def test_a_recurring_video_needs_its_patient_in_each_row(tmp_path, out):
    table = patients_table(tmp_path, [f"{n},{patient}" for patient in ("A", "B", "NA") for n in (1, 2)])
    with pytest.raises(InputError, match="video 1 has several patients, and some of its rows name none"):
        imported("table", table, out)


def test_a_pattern_for_the_videos_leaves_a_column_of_patients_in_force(tmp_path, out):
    touch(tmp_path, paths := [f"tape{n}/1.png" for n in range(8)])
    lines = (f"{path},Hook|Grasper,{'ABCD'[n // 2]}" for n, path in enumerate(paths))
    put(tmp_path, {"labels.csv": "\n".join(["file,labels,patient", *lines])})
    rows, _, _ = imported("table", tmp_path / "labels.csv", out, video_pattern=r"tape\d", as_patients=True)
    assert by_patient(rows, lambda path: int(path[4]) // 2)
    assert [row["video"] for row in read_csv(out)] == [path[:5] for path in paths]


def test_absolute_paths_outside_the_table_s_folder_are_found_with_their_cases(tmp_path, out):
    touch(tmp_path, paths := [f"disk/{name}/frames/0.png" for name in RECORDINGS])
    touch(tmp_path, ["labels/video99/0.png"])
    table = table_of(tmp_path / "labels", [*(tmp_path / path for path in paths), "video99/0.png"])
    rows, _, _ = imported("table", table, out)
    assert rows.pop("labels/video99/0.png")[1] == "video99"
    assert sorted(rows) == paths and by_patient(rows, lambda path: path[:9])


@pytest.mark.parametrize("layout", ["{}/ch1_video_0{}/1.png", "{}/video{}_1.png"])
def test_videos_whose_names_recur_in_many_folders_need_a_pattern(tmp_path, out, layout):
    touch(tmp_path, paths := [layout.format(f"2024-03-0{day}", n) for day in range(1, 5) for n in (1, 2, 3)])
    with pytest.raises(InputError, match=r"lies in 2024-03-01, 2024-03-02.*--video-pattern"):
        imported("table", table_of(tmp_path, paths), out)
    rows, _, _ = imported("table", table_of(tmp_path, paths), out, video_pattern="^([^/]+)/")
    assert by_patient(rows, lambda path: path[:10])


@pytest.mark.parametrize(
    "layout",
    [
        "{}/case0{}/{}.png",
        "{}/video0{}/{}.png",
        "{}/Patient_0{}/{}.mp4",
        "{}_case0{}/{}.png",
        "{}-north_case0{}/{}.png",
        "{}_case0{}_{}.png",
        "images/{}_case0{}_{}.png",
    ],
)
def test_two_sites_that_each_count_from_one_are_not_merged(tmp_path, out, layout):
    paths = [layout.format(site, n, file) for site in ("Bern", "H2") for n in (1, 2, 3) for file in (1, 2)]
    touch(tmp_path, paths)
    for path in (path for path in paths if path.endswith(".mp4")):
        pytest.importorskip("av")
        save_video(tmp_path / path, 1)
    with pytest.raises(InputError, match=r"lies in Bern[^,]*, H2.*--video-pattern") as refusal:
        imported("table", table_of(tmp_path, paths), out)
    as_one, _, apart = re.findall("'(.*?)'", str(refusal.value))
    for pattern, size in ((as_one, 4), (apart, 2)):
        rows, _, _ = imported("table", table_of(tmp_path, paths), out, video_pattern=pattern)
        assert set(map(len, grouped(rows))) == {size}


def test_the_pattern_for_two_sites_takes_no_folder_between_site_and_case(tmp_path, out):
    touch(
        tmp_path,
        paths := [f"{site}/{view}/case01/1.png" for site in ("Bern", "Lyon") for view in ("left", "right")],
    )
    with pytest.raises(InputError, match="lies in Bern, Lyon") as refusal:
        imported("table", table_of(tmp_path, paths), out)
    with pytest.raises(InputError, match="finds nothing"):
        imported(
            "table",
            table_of(tmp_path, paths),
            out,
            video_pattern=re.findall("'(.*?)'", str(refusal.value))[2],
        )


def test_a_video_without_a_patient_goes_with_the_patient_of_its_name(tmp_path, out):
    table = patients_table(tmp_path, ["1,3", "2,4", "3,NA", "4,NA", "5,6", "6,NA"])
    for seed in range(3):
        import_dataset("table", table, out, seed=seed)
        splits = [row["split"] for row in read_csv(out)]
        assert splits[:2] == splits[2:4] and splits[4] == splits[5]


def test_a_video_may_recur_in_the_folders_of_classes(tmp_path, out):
    paths = [f"{name}/video0{n}/{name}.png" for name in ("Hook", "Grasper", "Clipper") for n in range(4)]
    touch(tmp_path / "source", paths)
    rows, _, _ = imported("folders", tmp_path / "source", out)
    assert by_patient(rows, lambda path: path.split("/")[2])
    with pytest.raises(InputError, match="--images is not for folders"):
        imported("folders", tmp_path / "source", out, images=tmp_path)


def test_blank_lists_are_skipped_on_request(tmp_path, out):
    touch(tmp_path, ["a.png", "b.png", "c.png"])
    put(tmp_path, {"labels.csv": "file,labels\na.png,\nb.png,\nb.png,Hook\nc.png,Grasper"})
    rows, _, _ = imported("table", tmp_path / "labels.csv", out, columns=Columns(blank="skip"))
    assert sorted(rows) == ["b.png", "c.png"]


@needs_av
@pytest.mark.parametrize(
    "option, message",
    [({"fps": 50}, "counts frames at 50 fps"), ({"numbering": "frame-from-1"}, "--first-frame 1")],
)
def test_an_option_that_contradicts_a_video_file_is_refused(tmp_path, out, option, message):
    save_video(tmp_path / "video01.mp4", 4)
    put(tmp_path, {"labels.csv": "video,frame,labels\nvideo01,1,Hook\nvideo01,2,Grasper"})
    with pytest.raises(InputError, match=message):
        imported("table", tmp_path / "labels.csv", out, **option)


@pytest.mark.parametrize("column", ["video", "patient"])
def test_a_name_in_a_video_s_first_row_holds_for_all_its_rows(tmp_path, out, column):
    touch(tmp_path, paths := [f"video0{n}/{frame}.png" for n in range(4) for frame in (1, 2)])
    lines = (f"{path},Hook|Grasper,{'' if at % 2 else 'ABCD'[at // 2]}" for at, path in enumerate(paths))
    put(tmp_path, {"labels.csv": "\n".join([f"file,labels,{column}", *lines])})
    assert by_patient(imported("table", tmp_path / "labels.csv", out)[0], lambda path: path[:7])


def test_listed_numbers_mean_videos_which_take_their_patient_s_others_along(tmp_path, out):
    touch(tmp_path, [f"{n}.png" for n in range(1, 7)])
    patients = enumerate(["1", "1", "2", "3", "NA", "NA"], 1)
    lines = (f"{n}.png,Hook|Grasper,video0{n},{patient}" for n, patient in patients)
    put(tmp_path, {"labels.csv": "\n".join(["file,labels,video,patient_id", *lines])})
    rows, _, _ = imported("table", tmp_path / "labels.csv", out, lists={"val": ["2"], "test": ["4-5"]})
    assert [split for *_, split in rows.values()] == ["val", "val", "train", "test", "test", "train"]


def test_a_copy_beside_the_table_comes_before_its_absolute_path(tmp_path, out):
    names = [f"video0{n}/1.png" for n in range(4)]
    touch(tmp_path, [f"{folder}/{name}" for folder in ("test_data", "copy") for name in names])
    paths = [tmp_path / "test_data" / name for name in names]
    assert list(imported("table", table_of(tmp_path / "copy", paths), out)[0]) == [f"copy/{n}" for n in names]
    rows, _, _ = imported("table", table_of(tmp_path / "alone", paths), out)
    assert set(splits_of(rows).values()) == {"train", "val", "test"}
