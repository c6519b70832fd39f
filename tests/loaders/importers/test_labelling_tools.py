"""What CVAT, Label Studio and VIA export, and tables with a row for each label."""

import json

import pytest
from label_files import imported, labels_of, put, splits_of, touch
from pictures import needs_av, save_video
from tiny import write_csv

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns, import_dataset

LABELS = "<labels><label><name>snare</name></label><label><name>hook</name></label></labels>"


def cvat(task, body):
    return f"<annotations><version>1.1</version><meta>{task}</meta>{body}</annotations>"


def video_task(source, start=0, stop=7, step=1):
    frames = f"<start_frame>{start}</start_frame><stop_frame>{stop}</stop_frame>"
    frames += f"<frame_filter>step={step}</frame_filter>"
    return f"<task><id>4</id><mode>interpolation</mode>{frames}{LABELS}<source>{source}</source></task>"


def track(label, outside_by_frame):
    shapes = "".join(f'<box frame="{n}" outside="{flag}"/>' for n, flag in outside_by_frame.items())
    return f'<track label="{label}">{shapes}</track>'


def test_cvat_s_shapes_and_tags(tmp_path, out):
    images = (
        '<image name="a.png" subset="Train"><polygon label="hook"><attribute name="x">1</attribute></polygon>'
        '<tag label="bag"/></image><image name="b.png" subset="Train"/>'
        '<image name="a.png" subset="Test"><skeleton label="hook"><points label="tip"/></skeleton></image>'
    )
    put(tmp_path, {"annotations.xml": cvat(f"<project>{LABELS}</project>", images)})
    touch(tmp_path, ["images/Train/a.png", "images/Train/b.png", "images/Test/a.png"])
    rows, _, names = imported("auto", tmp_path, out)
    assert names == ["snare", "hook", "bag"]
    assert rows == {
        "images/Train/a.png": ({"hook", "bag"}, "", "train"),
        "images/Train/b.png": (set(), "", "train"),
        "images/Test/a.png": ({"hook"}, "", "test"),
    }


@needs_av
def test_cvat_s_tracks_hold_while_they_are_not_outside(tmp_path, out):
    tracks = track("hook", {0: 0, 1: 0, 2: 1, 4: 0, 6: 1}) + track("snare", {5: 0, 6: 0, 7: 0})
    stepped = cvat(video_task("op1_part2.mp4", 2, 6, 2), track("hook", {4: 0, 6: 1}))
    put(tmp_path, {"one/annotations.xml": cvat(video_task("op1_part1.mp4"), tracks), "two/a.xml": stepped})
    for part in (1, 2):
        save_video(tmp_path / f"op1_part{part}.mp4", 8)
    rows, _, _ = imported("auto", tmp_path, out)
    shown = ["hook", "hook", "", "", "hook", "hook snare", "snare", "snare"]
    assert labels_of(rows) == {f"op1_part1.mp4#{n}": set(own.split()) for n, own in enumerate(shown)} | {
        "op1_part2.mp4#2": set(),
        "op1_part2.mp4#4": {"hook"},
        "op1_part2.mp4#6": set(),
    }
    assert {video for _, video, _ in rows.values()} == {"op1"}


def test_cvat_s_tracks_join_only_images_that_count_from_the_same_frame(tmp_path, out):
    put(tmp_path, {"annotations.xml": cvat(video_task("op.mp4", stop=1), track("hook", {1: 0}))})
    touch(tmp_path, ["images/frame_000001.PNG", "images/frame_000002.PNG"])
    with pytest.raises(InputError, match="the images lack frame_000000"):
        import_dataset("cvat", tmp_path, out)
    touch(tmp_path, ["images/frame_000000.PNG"])
    assert labels_of(imported("cvat", tmp_path, out)[0]) == {
        "images/frame_000000.PNG": set(),
        "images/frame_000001.PNG": {"hook"},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cvat(video_task("a.mp4") + video_task("b.mp4"), track("hook", {9: 0})), "export each task alone"),
        (cvat(video_task("a.mp4"), track("hook", {9: 0})), "frame 9, which the task lacks"),
        (cvat(video_task("a.mp4", stop=10**12), ""), "more frames than the limit"),
        (cvat("", '<image name="a.png"><box/></image>'), "no entry 'label'"),
        (
            cvat(video_task("").replace("interpolation", "annotation"), track("hook", {1: 0})),
            "CVAT for images",
        ),
        ("<annotations><image", "unclosed token"),
    ],
)
def test_cvat_s_xml_that_cannot_be_placed_is_refused(tmp_path, out, text, cause):
    put(tmp_path, {"annotations.xml": text})
    with pytest.raises(InputError, match=f"annotations.xml: .*{cause}"):
        import_dataset("cvat", tmp_path, out)


@needs_av
def test_cvat_s_frame_names_are_frames_of_the_video_given(tmp_path, out):
    def export(numbers):
        content = {
            "images": [{"id": n + 1, "file_name": f"frame_{n:06}.PNG"} for n in numbers],
            "categories": [{"id": 1, "name": "hook"}],
            "annotations": [{"image_id": 3, "category_id": 1}],
        }
        put(tmp_path, {"instances_default.json": json.dumps(content)})
        return labels_of(imported("coco", tmp_path / "instances_default.json", out, images=video)[0])

    video = save_video(tmp_path / "op.mp4", 40, rate=5)
    assert export(range(0, 40, 2)) == {f"op.mp4#{n}": {"hook"} if n == 2 else set() for n in range(0, 40, 2)}
    # Images that were extracted by hand, from 1 or once a second, have such names too.
    for numbers, cause in ((range(1, 41), "has no frame_000000"), (range(8), "labels end at frame 7")):
        with pytest.raises(InputError, match=cause):
            export(numbers)


def task(image, *annotations):
    return {
        "data": {"image": image, "note": 3},
        "annotations": [one if isinstance(one, dict) else {"result": one} for one in annotations],
        "predictions": [{"result": [answer("choices", ["snare"])]}],
    }


def answer(kind, names, question="tool"):
    return {"from_name": question, "type": kind, "value": {kind: names}}


def test_label_studio_s_json(tmp_path, out):
    hook, bag = answer("choices", ["hook"]), answer("rectanglelabels", ["bag"])
    tasks = [
        task("/data/upload/1/0a1b2c3d-left_view.png", [hook, bag]),
        task("/data/local-files/?d=my%20frames/b%C3%A9.png", []),
        task("s3://bucket/c.png?signature=1", [hook], [hook], {"was_cancelled": True, "result": []}),
        task("d.png", [hook], {"ground_truth": True, "result": [answer("taxonomy", [["soft", "bag"]])]}),
        task("disputed.png", [hook], [bag]),
        task("skipped.png", {"was_cancelled": True, "result": []}),
        task("untouched.png"),
    ]
    put(tmp_path, {"export.json": json.dumps(tasks)})
    expected = {"left view": {"hook", "bag"}, "bé": set(), "c": {"hook"}, "d": {"bag"}}
    touch(tmp_path, [f"my frames/{name}.png" for name in (*expected, "disputed", "skipped", "untouched")])
    rows, said, _ = imported("auto", tmp_path, out)
    assert labels_of(rows) == {f"my frames/{name}.png": labels for name, labels in expected.items()}
    assert "1 images whose annotations disagree" in said and "2 images that were skipped or never" in said


def test_label_studio_s_other_questions_and_videos_name_no_classes(tmp_path, out):
    answers = [answer("choices", ["hook"]), answer("choices", ["blurred"], "quality")]
    put(tmp_path, {"export.json": json.dumps([task("a.png", answers)])})
    with pytest.raises(InputError, match=r"--attributes .* quality \(such as 'blurred'\)"):
        import_dataset("label-studio", tmp_path, out)
    rows, _, _ = imported("label-studio", tmp_path, out, columns=Columns(attributes=["Tool"]))
    assert labels_of(rows) == {"a.png": {"hook"}}
    put(tmp_path, {"export.json": json.dumps([task("a.mp4", answers)])})
    with pytest.raises(InputError, match="task 1: not an image's task"):
        import_dataset("label-studio", tmp_path, out)


def test_an_uploaded_file_joins_its_original_unless_that_is_in_doubt(tmp_path, out):
    joined = {
        "/data/upload/2/20240101-a.png": "a.png",
        "ffe01234-b.png": "b.png",
        "/data/upload/2/abcd0123-c.png": "abcd0123-c.png",
    }
    alone = ["20240101-d.png", "/data/upload/2/00000000-e_f.png"]
    write_csv(tmp_path / "l.csv", [{"image": name, "choice": "hook"} for name in (*joined, *alone)])
    touch(tmp_path, [*joined.values(), "c.png", "d.png", "e f.png", "e_(f).png"])
    assert list(imported("table", tmp_path, out, columns=Columns(labels="choice"))[0]) == [*joined.values()]


@pytest.mark.parametrize("column", ["filename", "#filename"])
def test_via_s_regions(tmp_path, out, column):
    regions = [
        ("a.png", {"tool": "hook", "view": "clear"}),
        ("b.png", {}),
        ("a.png", {"tool": {"bag": True, "snare": False}}),
    ]
    rows = [
        {column: name, "region_id": place, "region_attributes": json.dumps(own)}
        for place, (name, own) in enumerate(regions)
    ]
    write_csv(tmp_path / "via.csv", rows)
    with pytest.raises(InputError, match="--attributes"):
        import_dataset("auto", tmp_path, out)
    rows, _, _ = imported("auto", tmp_path / "via.csv", out, columns=Columns(attributes=["tool"]))
    assert labels_of(rows) == {"a.png": {"hook", "bag"}, "b.png": set()}


def test_a_frame_s_rows_are_united(tmp_path, out):
    put(tmp_path, {"l.csv": "file,x,labels,split\na.png,1,hook,test\nb.png,2,hook,val\na.png,3,bag,Test"})
    rows, said, _ = imported("table", tmp_path, out)
    assert labels_of(rows) == {"a.png": {"hook", "bag"}, "b.png": {"hook"}} and "1 rows add" in said
    assert splits_of(rows) == {"a.png": "test", "b.png": "val"}


@needs_av
def test_the_rows_of_a_clip_or_of_its_frame_are_united(tmp_path, out):
    save_video(tmp_path / "op.mp4", 3)
    for text in ("file,labels\nop.mp4,hook\nop.mp4,bag", "video,frame,x,labels\nop,0,1,hook\nop,0,2,bag"):
        put(tmp_path, {"l.csv": text})
        assert labels_of(imported("table", tmp_path, out)[0]) == {"op.mp4#0": {"hook", "bag"}}


@pytest.mark.parametrize(
    "text",
    [
        "file,labels,Annotator\na.png,hook,1\na.png,bag,2",
        "file,labels,rater_id\na.png,hook,1\na.png,bag,2",
        "file,labels,split\na.png,hook,train\na.png,bag,test",
        "file,labels,position\nop.mp4,hook,0\nop.mp4,bag,50",
    ],
)
def test_rows_that_may_mean_something_else_are_not_united(tmp_path, out, text):
    put(tmp_path, {"l.csv": text, "a.png": "x", "op.mp4": "x"})
    with pytest.raises(InputError, match=r"row 3: .* already has labels"):
        import_dataset("table", tmp_path, out)


def test_cvat_s_skeletons_leave_the_view_with_their_points_and_a_task_has_a_subset(tmp_path, out):
    shapes = "".join(
        f'<skeleton frame="{n}"><points label="tip" outside="1"/><points outside="{flag}"/></skeleton>'
        for n, flag in ((0, 0), (1, 1), (3, 0))
    )
    task = video_task("op.mp4", stop=3).replace("<mode>", "<subset>Test</subset><mode>")
    put(tmp_path, {"annotations.xml": cvat(task, f'<track label="hook">{shapes}</track>')})
    touch(tmp_path, [f"images/frame_{n:06}.PNG" for n in range(4)])
    rows = imported("cvat", tmp_path, out)[0].values()
    assert [(labels, split) for labels, _, split in rows] == [
        (labels, "test") for labels in ({"hook"}, set(), set(), {"hook"})
    ]


def test_coco_s_video_ids_hold_within_one_file(tmp_path, out):
    for split, video in (("train", "left"), ("val", "middle"), ("test", "right")):
        content = {
            "videos": [{"id": 1, "name": video}],
            "images": [{"id": 1, "file_name": f"{video}.png", "video_id": 1}],
            "categories": [{"id": 1, "name": "hook"}],
            "annotations": [{"image_id": 1, "category_id": 1}],
        }
        put(tmp_path, {f"{split}.json": json.dumps(content), f"{video}.png": "x"})
    rows = imported("coco", tmp_path, out)[0].values()
    assert {row[1:] for row in rows} == {("left", "train"), ("middle", "val"), ("right", "test")}


def test_coco_s_ids_may_be_whole_numbers_floats_or_text(tmp_path, out):
    content = {
        "images": [
            {"id": 1, "file_name": "a.png", "video_id": 7.0},
            {"id": "2", "file_name": "b.png", "video_id": "7"},
        ],
        "categories": [{"id": "1", "name": "hook"}, {"id": 2.0, "name": "snare"}],
        "annotations": [{"image_id": 1.0, "category_id": 2}, {"image_id": 2, "category_id": 1}],
    }
    put(tmp_path, {"train.json": json.dumps(content), "a.png": "x", "b.png": "x"})
    rows = imported("coco", tmp_path, out)[0]
    assert rows == {"a.png": ({"snare"}, "7", "train"), "b.png": ({"hook"}, "7", "train")}


def test_each_image_of_a_cvat_project_has_its_task_s_video(tmp_path, out):
    tasks = video_task("left.mp4") + video_task("right.mp4").replace("<id>4<", "<id>5<")
    images = '<image name="a.png" task_id="5"><tag label="hook"/></image><image name="b.png" task_id="4"/>'
    put(tmp_path, {"annotations.xml": cvat(f"<project><tasks>{tasks}</tasks></project>", images)})
    with pytest.raises(InputError, match="export each task alone"):
        imported("cvat", tmp_path, out)
    touch(tmp_path, ["a.png", "b.png"])
    rows = imported("cvat", tmp_path, out)[0]
    assert {path: row[:2] for path, row in rows.items()} == {
        "a.png": ({"hook"}, "right.mp4"),
        "b.png": (set(), "left.mp4"),
    }


def test_tasks_that_nobody_labelled_are_left_out_of_label_studio_s_csv(tmp_path, out):
    put(tmp_path, {"l.csv": "annotation_id,choice,image,lead_time\n1,hook,a.png,2\n,,b.png,\n2,,c.png,1\n"})
    touch(tmp_path, ["a.png", "b.png", "c.png"])
    rows, said, _ = imported("table", tmp_path, out, columns=Columns(labels="choice"))
    assert labels_of(rows) == {"a.png": {"hook"}, "c.png": set()} and "1 tasks" in said


def test_a_row_for_each_box_of_images_named_without_their_ending(tmp_path, out):
    put(tmp_path, {"l.csv": "image,class,xmin,Patient ID\na,hook,3,P\na,bag,9,P\nb,bag,1,P\n"})
    touch(tmp_path, ["a.png", "b.png"])
    rows = imported("table", tmp_path, out, columns=Columns(labels="class"))[0]
    assert labels_of(rows) == {"a.png": {"hook", "bag"}, "b.png": {"bag"}}
    assert {video for _, video, _ in rows.values()} == {"P"}


def test_each_of_several_darknet_exports_is_read(tmp_path, out):
    for video in ("video01", "video02"):
        files = {
            "obj.names": "hook",
            "obj.data": "train = data/train.txt",
            "obj_train_data/a.txt": "0 0 0 1 1",
        }
        put(tmp_path / video, files | {"train.txt": "data/obj_train_data/a.png", "obj_train_data/a.png": "x"})
    assert [row[:2] for row in imported("yolo", tmp_path, out)[0].values()] == [
        ({"hook"}, "video01"),
        ({"hook"}, "video02"),
    ]


def test_yolo_s_labels_in_a_folder_of_another_name_leave_no_video_empty(tmp_path, out):
    put(tmp_path, {"classes.txt": "hook", "labels/video01/a.txt": "0", "labels/VID02/b.txt": "0"})
    touch(tmp_path, ["images/video01/a.png", "images/video02/b.png"])
    with pytest.raises(InputError, match=r"video02 has no label files, though .*VID02 has b\.txt"):
        import_dataset("yolo", tmp_path, out)


def test_yolo_counts_the_label_files_and_images_that_have_no_partner(tmp_path, out):
    put(
        tmp_path, {"classes.txt": "hook", "notes.txt": "x"} | {f"labels/video01/{n}.txt": "0" for n in "abcd"}
    )
    touch(tmp_path, [f"images/video01/{name}.png" for name in "aef"])
    assert "1 frames; without a partner: 3 label files, 2 images" in imported("yolo", tmp_path, out)[1]


def test_roboflow_s_augmented_copies_stay_together_and_are_named_if_tested(tmp_path, out):
    names = [f"{name}_jpg.rf.{copy * 32}" for name in "abcdefgh" for copy in "abc"]
    put(tmp_path, {"data.yaml": "names: [hook]"} | {f"train/labels/{name}.txt": "0" for name in names})
    touch(tmp_path, [f"train/images/{name}.jpg" for name in names])
    with pytest.raises(InputError, match=r"augmented copies.*--video-pattern"):
        import_dataset("yolo", tmp_path, out, independent_frames=True)
    rows, said, _ = imported("yolo", tmp_path, out, video_pattern=r"([^/]*)\.rf\.")
    assert len({row[1:] for row in rows.values()}) == 8 and "look like augmented copies" in said


def test_a_folder_of_unlabelled_images_is_no_class(tmp_path, out):
    touch(tmp_path, ["my_test/hook/a.png", "my_test/bag/b.png", "my_test/no_label/c.png", "Unlabeled/d.png"])
    rows, said, _ = imported("folders", tmp_path, out)
    assert labels_of(rows) == {"my_test/hook/a.png": {"hook"}, "my_test/bag/b.png": {"bag"}}
    assert "folder: 2 images" in said and set(splits_of(rows).values()) == {"train"}


@needs_av
def test_the_folders_of_video_files_give_their_split(tmp_path, out):
    splits = {"op1": "test", "op2": "train", "op3": "val"}
    put(tmp_path, {"l.csv": "file,labels\n" + "".join(f"{name}.mp4,hook\n" for name in splits)})
    for name, split in splits.items():
        (tmp_path / split).mkdir()
        save_video(tmp_path / split / f"{name}.mp4", 2)
    rows, said, _ = imported("table", tmp_path, out)
    assert {video: split for _, video, split in rows.values()} == splits and "the source's own" in said
