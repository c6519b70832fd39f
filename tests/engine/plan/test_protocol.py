from argparse import ArgumentParser

import pytest
from PIL import Image

from endoshot.engine.check import check
from endoshot.engine.cli import check as check_command
from endoshot.engine.plan import protocol
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.tables.classes import Classes, read_classes, write_classes
from endoshot.loaders.tables.frames import read_frames

CLASSES = Classes(tuple("ABCDE"), ("seen", "seen", "s1", "s1", "s2"), ("A sentence.",) * 5)
ROWS = ["A,1,train", "A|C,1,train", "B,2,train", ",1,train", "A|E,2,train"]
ROWS += ["A|B|C,3,val", ",3,val", "D|E,3,val", "A|B|C|D|E,4,test", ",4,test"]


def frames_of(folder, rows):
    lines = ["path,labels,video,split", *(f"{i}.png,{row}" for i, row in enumerate(rows))]
    (folder / "frames.csv").write_text("\n".join(lines))
    write_classes(folder / "classes.csv", CLASSES)
    return read_frames(folder / "frames.csv", CLASSES)


def test_filters(tmp_path):
    selection = protocol.select_frames(frames_of(tmp_path, ROWS), CLASSES.groups)
    assert [rows.tolist() for rows in selection.by_split().values()] == [[0, 2], [5, 6], [8, 9]]
    assert selection.left_out == {
        "training frames that show an unseen class": 2,
        "training frames that show no class": 1,
        "validation frames that show an s2 class": 1,
    }


def test_stride_counts_each_video_before_the_filters(tmp_path):
    frames = frames_of(tmp_path, ROWS)
    kept = protocol.strided(frames, 2)
    assert kept.tolist() == [True, False, True, True, False] + [True] * 5
    selection = protocol.select_frames(frames, CLASSES.groups, kept)
    assert selection.left_out["frames skipped by the stride"] == 2
    assert sum(selection.left_out.values()) + sum(map(len, selection.by_split().values())) == len(frames)


def test_what_makes_training_impossible(tmp_path):
    frames = frames_of(tmp_path, ["A|C,1,train", ",2,val", "A|E,2,val"])
    problems = protocol.selection_problems(frames, CLASSES, protocol.select_frames(frames, CLASSES.groups))
    for problem, cause in zip(problems, ["usable training", "usable validation", "no test"], strict=True):
        assert cause in problem
    unseen = Classes(CLASSES.names, ("s1",) * 5, CLASSES.phrases)
    problems = protocol.selection_problems(frames, unseen, protocol.select_frames(frames, unseen.groups))
    assert "no class in the group 'seen'" in problems[0]


def test_warnings(tmp_path):
    frames = frames_of(tmp_path, [*ROWS, "A,1,test"])
    selection = protocol.select_frames(frames, CLASSES.groups)
    assert protocol.selection_problems(frames, CLASSES, selection) == []
    starts = [
        "video 1 lies in more than one split (train, test)",
        "class D (s1) is in no usable val",
        "group s2",
    ]
    for warning, start in zip(protocol.selection_warnings(frames, CLASSES, selection), starts, strict=True):
        assert warning.startswith(start)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("video01", "VIDEO01"),
        ("video01", "VID1"),
        ("seg8k_video01", "t50_VID01"),
        ("VID01_t50_full", "video_01.mp4"),
        ("case_7_part_001", "Case 7 part 2"),
        ("LC001_pt01", "LC001_pt02"),
        ("0042_pt1", "0042_pt2"),
        ("Jos\xe9", "Jose\u0301"),
        ("007", "7.0"),
    ],
)
def test_one_operation_is_one_video_however_it_is_spelt(tmp_path, first, second):
    frames = frames_of(tmp_path, [f"A,{first},train", f"A,{second},test"])
    assert frames.videos[0] == frames.videos[1]
    [problem] = protocol.shared_video_problems(frames)
    assert "train in row 2 and test in row 3" in problem


def test_other_operations_stay_apart(tmp_path):
    names = ["video01", "v01", "1", "video10", "a_video1", "b_video1", "1_11", "11_1", "part1", "part2"]
    names += ["video_clip_1", "video_clip_2", "1.10", "1.1", "site_pt_1", "site_pt_2", ""]
    assert frames_of(tmp_path, [f"A,{name},train" for name in names]).videos == names


def test_rows_without_a_video_cell_go_by_their_file(tmp_path):
    rows = ["a/op_part1.mp4,0,,train", "./a/op_part2.mp4,0,,test", "b/op_part1.mp4,0,,val"]
    (tmp_path / "frames.csv").write_text("\n".join(["path,frame,labels,split", *rows]))
    [problem] = protocol.shared_video_problems(read_frames(tmp_path / "frames.csv", CLASSES))
    assert "split: train in row 2 and test in row 3. " in problem


def test_check_counts_and_lists_every_problem(tmp_path, capsys):
    frames_of(tmp_path, ROWS)
    for i in range(len(ROWS)):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{i}.png")
    parser = ArgumentParser()
    check_command.configure(parser)
    arguments = parser.parse_args([str(tmp_path / "frames.csv"), "--classes", str(tmp_path / "classes.csv")])
    assert check_command.run(arguments) == 0
    printed = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"train 2 5 2", "A seen 3 -> 1 1 -> 1 1 -> 1"} <= set(printed)

    (tmp_path / "0.png").unlink()
    (tmp_path / "1.png").write_bytes(b"")
    with (tmp_path / "frames.csv").open("a") as table:
        table.write("\nx.png,Z,1,train\n")
    result = check(tmp_path / "frames.csv", tmp_path / "classes.csv")
    causes = [
        "row 12: unknown class 'Z'",
        "row 2: 0.png: the file is missing",
        "row 3: 1.png: the file is empty",
    ]
    for problem, cause in zip(result.problems, causes, strict=True):
        assert cause in problem
    with pytest.raises(InputError, match="3 problems"):
        check_command.run(arguments)
    assert check(tmp_path / "frames.csv", tmp_path / "no.csv").problems == [
        f"{tmp_path}/no.csv: no such file"
    ]


def test_real_frames_after_the_filters(real_data):
    classes = read_classes(real_data / "m2cai16" / "classes.csv")
    selection = protocol.select_frames(
        read_frames(real_data / "m2cai16" / "frames.csv", classes), classes.groups
    )
    assert list(map(len, selection.by_split().values())) == [624, 169, 614]
