"""Labelling tools' exports: nothing is dropped, guessed or joined to another folder's image without a word."""

import gzip
import json

import pytest
from label_files import imported, labels_of, put, splits_of, tool_file, tools_at, touch

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers.matching.naming import frame_in

XML = "<annotation><object><name>{}</name></object></annotation>"


def coco(labels, categories=("hook", "bag"), **each_image):
    """`labels` maps a file name to its category's number, or to None."""
    return json.dumps(
        {
            "images": [
                {"id": i, "file_name": name, **{key: own[i] for key, own in each_image.items()}}
                for i, name in enumerate(labels)
            ],
            "categories": [
                {"id": i, **(one if isinstance(one, dict) else {"name": one})}
                for i, one in enumerate(categories)
            ],
            "annotations": [
                {"image_id": i, "category_id": float(c)}
                for i, c in enumerate(labels.values())
                if c is not None
            ],
        }
    )


@pytest.fixture
def endoscapes(tmp_path):
    for video, folder in enumerate(("train", "val", "test", "train_seg", "all")):
        names = [f"{video}_{frame}.jpg" for frame in (0, 25, 50)]
        every = coco(dict(zip(names, (0, None, None), strict=True)), is_det_keyframe=[True, True, False])
        boxed = coco({names[0]: 0, names[1]: None}, video_id=[video] * 2)
        put(tmp_path / "set" / folder, {"annotation_coco.json": boxed, "annotation_ds_coco.json": every})
        touch(tmp_path / "set" / folder, names)
    return tmp_path / "set"


@pytest.mark.parametrize("format", ["coco", "endoscapes", "auto"])
def test_endoscapes_gives_its_boxed_frames_in_its_own_splits(endoscapes, out, format):
    rows, said, _ = imported(format, endoscapes, out)
    assert rows == {
        f"set/{split}/{video}_{frame}.jpg": (labels, str(video), split)
        for video, split in enumerate(("train", "val", "test"))
        for frame, labels in ((0, {"hook"}), (25, set()))
    }
    assert "files not used: all/annotation_coco.json" in said


def test_frames_that_were_never_boxed_are_left_out_and_the_parent_folder_gives_the_split(endoscapes, out):
    rows, said, _ = imported("coco", endoscapes / "test/annotation_ds_coco.json", out)
    assert splits_of(rows) == {"set/test/2_0.jpg": "test", "set/test/2_25.jpg": "test"}
    assert "left out 1 images with is_det_keyframe false" in said


@pytest.mark.parametrize("root", ["my-project", "hook"])
def test_a_root_category_is_no_class(tmp_path, out, root):
    categories = [{"name": root, "supercategory": "none"}]
    categories += [{"name": name, "supercategory": root} for name in ("hook", "bag")]
    put(tmp_path, {"_annotations.coco.json": coco({"a.jpg": 1}, categories)})
    assert imported("coco", tmp_path, out)[2] == ["hook", "bag"]


@pytest.mark.parametrize(
    ("written", "there"),
    [
        ("video02/0.png", "images/video01/0.png"),
        ("/home/me/case2/cam/0.png", "case1/cam/0.png"),
        ("left/0.png", "images/right/0.png"),
        ("alice/cam/0.png", "bob/cam/0.png"),
        ("val/0.png", "train/0.png"),
    ],
)
def test_labels_never_join_an_image_of_another_folder(tmp_path, out, written, there):
    put(tmp_path, {"instances.json": coco({written: 0, "b.png": 1})})
    touch(tmp_path, [there, "b.png"])
    rows, said, _ = imported("coco", tmp_path, out)
    assert list(rows) == ["b.png"]
    assert "without a partner: 1 label rows, 1 images" in said and "in another folder" in said


@pytest.mark.parametrize(
    ("written", "there"),
    [
        ("VID01/0.png", "frames/video1/0.jpg"),
        ("C:\\Users\\me\\Desktop\\export\\0.png", "batch/0.png"),
        ("old/project/case1/0.png", "images/case1/0.png"),
        ("images_001/images/0.png", "0.png"),
        ("0.png", "set/case1/0.png"),
    ],
)
def test_a_moved_image_still_gets_its_labels(tmp_path, out, written, there):
    put(tmp_path, {"instances.json": coco({written: 0})})
    touch(tmp_path, [there])
    assert labels_of(imported("coco", tmp_path, out)[0]) == {there: {"hook"}}


@pytest.mark.parametrize(
    ("label", "image"),
    [
        ("Annotations/v2/0.xml", "JPEGImages/v1/0.jpg"),
        ("Annotations/a/0.xml", "JPEGImages/b/0.jpg"),
        ("val/0.xml", "train/0.jpg"),
        ("task_jones/0.xml", "task_smith/0.jpg"),
    ],
)
def test_nor_does_a_label_file_in_a_folder_of_its_own(tmp_path, out, label, image):
    put(
        tmp_path,
        {label: XML.format("hook"), image: "", "task_smith/b.xml": XML.format("bag"), "task_smith/b.jpg": ""},
    )
    assert list(imported("voc", tmp_path, out)[0]) == ["task_smith/b.jpg"]


@pytest.mark.parametrize(
    ("name", "own", "other"), [("instances_train", "train", "val"), ("video02", "VID02", "VID01")]
)
def test_nor_does_a_label_file_that_is_named_after_its_folder(tmp_path, out, name, own, other):
    put(tmp_path, {f"annotations/{name}.json": coco({"1.jpg": 0, "2.jpg": 1})})
    touch(tmp_path / "images", [f"{own}/2.jpg", f"{other}/1.jpg", f"{other}/2.jpg"])
    assert list(imported("coco", tmp_path, out)[0]) == [f"images/{own}/2.jpg"]


@pytest.mark.parametrize(
    ("label", "image", "apart"),
    [
        ("Downloads/job_12/a.json", "data/cholec/frames/a.jpg", True),
        ("Downloads/job_12/a.xml", "data/cholec/frames/a.jpg", True),
        ("annotations/coco/train.json", "images/train/a.jpg", False),
        ("annotations/val.json", "images/train/a.jpg", False),
        ("annotations/v2/all.json", "images/video01/a.jpg", False),
        ("annotations/train/a.xml", "images/video01/a.jpg", False),
        ("my xml/a.xml", "my pictures/a.jpg", False),
    ],
)
def test_folders_that_do_not_contradict_each_other_are_no_obstacle(tmp_path, out, label, image, apart):
    is_voc = label.endswith(".xml")
    put(tmp_path, {label: XML.format("hook") if is_voc else coco({"a.jpg": 0}), image: ""})
    source, images = ((tmp_path / label).parent, (tmp_path / image).parent) if apart else (tmp_path, None)
    assert labels_of(imported("voc" if is_voc else "coco", source, out, images=images)[0]) == {
        image: {"hook"}
    }


def test_a_label_stays_within_its_own_export_and_joins_no_mask(tmp_path, out):
    put(tmp_path, {f"smith/{name}.xml": XML.format("hook") for name in "12"})
    touch(tmp_path, ["smith/JPEGImages/1.png", "smith/SegmentationClass/1.jpg", "jones/2.jpg"])
    assert list(imported("voc", tmp_path, out)[0]) == ["smith/JPEGImages/1.png"]


def test_hundreds_of_images_of_one_name_each_get_their_own_labels(tmp_path, out):
    names = [f"case{i}/a/b/c/0.png" for i in range(300)]
    touch(tmp_path / "images", names[1:])
    put(tmp_path, {f"Annotations/{name[:-3]}xml": XML.format(f"c{i % 7}") for i, name in enumerate(names)})
    put(
        tmp_path, {"a.json": coco({name: i % 7 for i, name in enumerate(names)}, [f"c{i}" for i in range(7)])}
    )
    for format in ("voc", "coco"):
        rows, _, _ = imported(format, tmp_path, out)
        assert labels_of(rows) == {f"images/{name}": {f"c{i % 7}"} for i, name in enumerate(names) if i}


def test_a_hash_is_never_a_frame_number(tmp_path, out):
    stems = {
        "video01_000012_png.rf.aa1f3": 12,
        "000012_jpg.rf.0123456789": 12,
        "video01_000012_9f86d081": 12,
        "frame12-3f2504e0-4f89-11d3-9a0c-0305e82c3301": 12,
        "01fb5c78-000012": 12,
        "cam1frame0012": 12,
        "v01f000012": 12,
        "9f86d081": None,
        "video01_abcdef12": None,
    }
    assert {stem: frame_in(stem) for stem in stems} == stems
    put(tmp_path, {"video01-tool.txt": tool_file(4)})
    names = [f"video01_{n:06}_png.rf.aa1f{3 - n}.jpg" for n in range(4)]
    touch(tmp_path, names)
    assert labels_of(imported("cholec80", tmp_path, out)[0]) == {
        name: tools_at(n) for n, name in enumerate(names)
    }


@pytest.mark.parametrize("source", ["", "devkit/VOC", "devkit/VOC/Annotations"])
def test_voc_s_lists_are_found_from_a_parent_folder_and_in_any_case(tmp_path, out, source):
    folder = tmp_path / "devkit/VOC"
    put(folder, {f"Annotations/{name}.XML": XML.format(name) for name in ("Hook", "Bipolar", "Grasper")})
    touch(folder / "JPEGImages", ["Hook.png", "Bipolar.png", "Grasper.png"])
    lists = {
        "Train.txt": "Hook\n",
        "Validation.TXT": "bipolar.png\n\n",
        "TEST.txt": "Grasper\ngone\n",
        "extra.txt": "Hook",
    }
    put(folder / "imagesets/main", lists)
    rows, said, names = imported("voc", tmp_path / source, out)
    assert {min(labels): split for labels, _, split in rows.values()} == {
        "Hook": "train",
        "Bipolar": "val",
        "Grasper": "test",
    }
    assert names == ["Grasper", "Bipolar", "Hook"], "as Cholec80's own tables have them"
    assert "1 entries of the split lists have no labels: gone" in said
    assert ("extra.txt" in said) != source.endswith("Annotations")


def test_voc_has_the_tags_that_cvat_writes_into_its_class_lists(tmp_path, out):
    put(tmp_path, {"Annotations/a 1.xml": XML.format("Hook"), "Annotations/b.xml": "<annotation/>"})
    touch(tmp_path / "JPEGImages", ["a 1.png", "b.png"])
    lists = {
        "my_task.txt": "a 1\nb\n",
        "background_my_task.txt": "a 1 -1\nb -1\n",
        "clip_applier_my_task.txt": "a 1 -1\nb  1\n",
        "Hook_my_task.txt": "a 1 -1\nb -1\n",
        "smoke_my_task.txt": "a 1  1\nb  1\n",
    }
    put(tmp_path / "ImageSets/Main", lists)
    assert imported("voc", tmp_path, out)[2] == ["Hook"], "elsewhere such lists only repeat the objects"
    put(tmp_path, {"labelmap.txt": "background:0,0,0::"})
    out.with_name("classes.csv").unlink()
    rows, _, names = imported("voc", tmp_path, out)
    assert {path.rpartition("/")[2]: labels for path, labels in labels_of(rows).items()} == {
        "a 1.png": {"Hook", "smoke"},
        "b.png": {"clip_applier", "smoke"},
    }
    assert sorted(names) == ["Hook", "clip_applier", "smoke"]


def test_yolo_names_all_that_it_does_not_use(tmp_path, out):
    settings = (
        "Train: images/a\nvalidation: images/b\ntest: ../gone/test/images\nflip_idx: [1]\nnc: 11\nnames: [{}]"
    )
    put(
        tmp_path,
        {"data.yaml": settings.format(",".join(f"c{i}" for i in range(11))), "other.yml": "epochs: 3"},
    )
    put(
        tmp_path / "labels",
        {"a/1.txt": "1.000e+01 0 0 1 1", "b/1.txt": "1.0 0 0 1 1", "b/2.txt": "0 0 0 1 1"},
    )
    touch(tmp_path / "images", ["a/1.jpg", "b/1.jpg", "c/1.jpg"])
    rows, said, _ = imported("yolo", tmp_path, out)
    assert rows == {"images/a/1.jpg": ({"c10"}, "", "train"), "images/b/1.jpg": ({"c1"}, "", "val")}
    for line in (
        "test/images` is not used",
        "not used: flip_idx",
        "no split lists: images/c/1.jpg",
        "1 label files",
        "other.yml",
    ):
        assert line in said


@pytest.mark.parametrize(
    "files",
    [
        {  # CVAT
            "obj.data": "classes = 3\nnames = data/obj.names\ntrain = data/train.txt\nValidation = data/v.txt",
            "obj.names": "hook\n\nbag\n\n",
            "train.txt": "data/obj_train_data/a.PNG",
            "v.txt": "data/obj_v_data/b.PNG",
            "obj_train_data/a.PNG": "",
            "obj_train_data/a.txt": "0 0 0 1 1",
            "obj_v_data/b.PNG": "",
            "obj_v_data/b.txt": "2 0 0 1 1",
        },
        {  # Roboflow's Darknet
            "train/_darknet.labels": "hook\nbag",
            "train/a.jpg": "",
            "train/a.txt": "0 0 0 1 1",
            "valid/_darknet.labels": "hook\nbag",
            "valid/b.jpg": "",
            "valid/b.txt": "1 0 0 1 1",
        },
        {  # LabelImg, with the labels beside the images
            "train/classes.txt": "hook\nbag",
            "train/a.jpg": "",
            "train/a.txt": "0 0 0 1 1",
            "val/Images/b.jpg": "",
            "val/Labels/b.txt": "1 0 0 1 1",
        },
        {  # Darknet's own
            "cfg/voc.data": "train = data/train.txt\nvalid = data/test.txt",
            "data/voc.names": "hook\nbag",
            "data/train.txt": "/home/me/JPEGImages/a.jpg",
            "data/JPEGImages/a.jpg": "",
            "data/labels/a.txt": "0 0 0 1 1",
            "data/test.txt": "/home/me/JPEGImages/b.jpg",
            "data/JPEGImages/b.jpg": "",
            "data/labels/b.txt": "1 0 0 1 1",
        },
        {  # LabelImg
            "labels/classes.txt": "hook\r\nbag\r\n",
            "images/train/a.jpg": "",
            "images/val/b.jpg": "",
            "labels/train/a.txt": "0 0 0 1 1",
            "labels/val/b.txt": "1 0 0 1 1",
        },
    ],
)
@pytest.mark.parametrize("format", ["yolo", "auto"])
def test_yolo_without_yaml(tmp_path, out, files, format):
    put(tmp_path / "set", files)
    rows, said, names = imported(format, tmp_path / "set", out)
    assert sorted((min(labels), split) for labels, _, split in rows.values()) == [
        ("bag", "val"),
        ("hook", "train"),
    ]
    assert names == ["hook", "bag"] and "not used" not in said


def test_nih_s_classes_come_in_the_baseline_s_order_from_a_compressed_table(tmp_path, out):
    findings = ["Edema", "Mass", "Effusion", "Cardiomegaly"]
    rows = [f"{i:08}_000.png,{finding},{i}" for i, finding in enumerate(findings)]
    text = "\n".join(["Image Index,Finding Labels,Patient ID", *rows])
    (tmp_path / "Data_Entry_2017.csv.gz").write_bytes(gzip.compress(text.encode()))
    put(tmp_path / "lists", {"Test_List.txt": "00000003_000.png", "train_val_list.txt": "00000000_000.png"})
    rows, _, names = imported("auto", tmp_path, out)
    assert splits_of(rows) == {"00000000_000.png": "train", "00000003_000.png": "test"}
    assert names == ["Cardiomegaly", "Effusion", "Mass", "Edema"]


@pytest.mark.parametrize("format", ["labelme", "auto"])
def test_labelme_as_cholecinstanceseg_ships_it(tmp_path, out, format):
    def labelme(path, *labels, **flags):
        return json.dumps(
            {"flags": flags, "shapes": [{"label": label} for label in labels], "imagePath": path}
        )

    files = {
        "train/VID01_full/ann_dir/t50_VID01_000001.json": labelme(
            "img_dir/t50_VID01_000001.png", "bipolar", "hook", "hook"
        ),
        "train/VID01_full/ann_dir/t50_VID01_000002.json": labelme("..\\old name.png", "_background_"),
        "val/VID02_full/ann_dir/t50_VID02_000001.json": labelme(None, snare=True, scissors=False),
    }
    put(tmp_path, files | {"statistics.json": "[]"})
    images = [name.replace("ann_dir", "img_dir").replace(".json", ".png") for name in files]
    touch(tmp_path, [*images, "val/VID02_full/img_dir/t50_VID02_000002.png"])
    rows, said, names = imported(format, tmp_path, out)
    expected = [
        ({"hook", "bipolar"}, "VID01", "train"),
        (set(), "VID01", "train"),
        ({"snare"}, "VID02", "val"),
    ]
    assert rows == dict(zip(images, expected, strict=True))
    assert names == ["hook", "bipolar", "snare"], "as its COCO files have them"
    assert "0 label rows, 1 images" in said and "statistics.json" in said and "_background_" in said


@pytest.mark.parametrize("format", ["folders", "auto"])
def test_a_folder_for_each_class(tmp_path, out, format):
    files = {"Train/hook/1.png": "a", "Train/bag/1.png": "a", "Train/bag/2.png": "b", "Train/hook/2.png": "c"}
    put(tmp_path / "set", files | {"bag/test/v3/1.png": "a", "Train/bag/notes.txt": ""})
    rows, said, _ = imported(format, tmp_path / "set", out, lists=None)
    assert labels_of(rows) == {
        "set/Train/bag/1.png": {"bag", "hook"},
        "set/Train/bag/2.png": {"bag"},
        "set/Train/hook/2.png": {"hook"},
        "set/bag/test/v3/1.png": {"bag"},
    }
    assert rows["set/bag/test/v3/1.png"][1:] == ("v3", "test") and "notes.txt" in said


@pytest.mark.parametrize("layout", ["seg_{}/{}", "tools/{}/{}", "{}/images/{}"])
def test_folders_around_the_classes_are_none(tmp_path, out, layout):
    files = {
        f"{layout.format(s, c)}/{s}{c}.png": ({c}, "", s)
        for s in ("train", "val", "test")
        for c in ("hook", "bag")
    }
    touch(tmp_path, files)
    assert imported("auto", tmp_path, out)[0] == files


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": XML, "a.json": coco({"a.png": 0})}, "could be coco or voc"),
        ({"mine.csv": "a,b"}, "Candidates: table, for mine.csv$"),
        ({"video01/1.png": "", "video02/1.png": ""}, "Candidates: folders"),
    ],
)
def test_auto_lists_the_candidates(tmp_path, out, files, cause):
    put(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        imported("auto", tmp_path, out)


def test_auto_takes_no_patients_folders_for_classes(tmp_path, out):
    touch(tmp_path, ["patient1/a.png", "patient2/b.png"])
    with pytest.raises(InputError, match="format"):
        imported("auto", tmp_path, out)
