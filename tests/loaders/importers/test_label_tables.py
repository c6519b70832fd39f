"""The `table` importer, and the datasets that are built on it."""

import json

import pytest
from label_files import imported, labels_of, put, touch
from pictures import needs_av, save_video
from tiny import read_csv, write_csv

from endoshot.engine.cli import main
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns
from endoshot.loaders.importers.detect import recognise
from endoshot.loaders.tables.classes import read_classes

UNCLEAR = "A title\n\nFile;Age;Hook;Bag\na.png;61;1;\nb.png;62;-1;0\nc.png;63;0,5;1,0\nd.png;64;0;TRUE\n"


@pytest.mark.parametrize(
    ("meaning", "expected"),
    [
        ("absent", {"a.png": {"Hook"}, "b.png": set(), "c.png": {"Bag"}, "d.png": {"Bag"}}),
        (
            "present",
            {"a.png": {"Hook", "Bag"}, "b.png": {"Hook"}, "c.png": {"Hook", "Bag"}, "d.png": {"Bag"}},
        ),
        ("skip", {"d.png": {"Bag"}}),
    ],
)
def test_unclear_cells_mean_what_the_options_say(tmp_path, out, meaning, expected):
    put(tmp_path, {"mine.csv": UNCLEAR})
    columns = Columns(classes=["hook", "bag"], blank=meaning, minus_one=meaning, half=meaning)
    rows, said, _ = imported("table", tmp_path, out, columns=columns)
    assert {name: {label.title() for label in labels} for name, labels in labels_of(rows).items()} == expected
    assert "1 cells that are -1" in said and "columns not used: Age" in said


def test_without_options_each_unclear_column_is_one_problem_with_its_remedy(tmp_path, out, capsys):
    put(tmp_path, {"mine.csv": UNCLEAR})
    assert main(["import", "table", str(tmp_path / "mine.csv"), "--out", str(out)]) == 2
    error = capsys.readouterr().err
    assert "4 problems" in error and "also in 3 more" in error
    assert all(option in error for option in ("--class-columns", "--blank", "--minus-one", "--half"))


def test_the_numbers_of_images_in_their_video_are_kept(tmp_path, out):
    rows = ["a.png,0,Hook,p1,train", "b.png,25,Bag,p1,train", "c.png,,Bag,p2,val", "d.png,7,Hook,p3,test"]
    put(tmp_path, {"mine.csv": "\n".join(["path,frame,labels,video,split", *rows])})
    touch(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    imported("table", tmp_path / "mine.csv", out)
    assert [row["frame"] for row in read_csv(out)] == ["0", "25", "", "7"]


def test_a_column_of_lists_by_the_command(tmp_path, out):
    rows = ["a,\"['b c', 'a', nan]\",p1,Training", "b,a|d; a,p2,valid", "c,,p3,TEST"]
    put(tmp_path, {"mine.tsv": "\n".join(["id,tags,who,part", *rows])})
    touch(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    options = [
        "--path-column",
        "ID",
        "--list-column",
        "tags",
        "--video-column",
        "who",
        "--split-column",
        "part",
    ]
    assert main(["import", "table", str(tmp_path), "--out", str(out), *options]) == 0
    assert out.read_text().splitlines()[1:] == ["a.jpg,a|b c,p1,train", "b.jpg,a|d,p2,val", "c.jpg,,p3,test"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['hook' 'clip applier']", {"hook", "clip applier"}),
        ("[np.str_('hook'), np.str_('bag')]", {"hook", "bag"}),
        ("""['forceps, bipolar', "surgeon's hand"]""", {"forceps, bipolar", "surgeon's hand"}),
        ('{"choices": ["hook", "bag"]}', {"hook", "bag"}),
        ("[hook,\xa0nan]", {"hook"}),
        ("set()", set()),
        ("nan", set()),
        ('[{"x": 3, "rectanglelabels": ["hook"]}, {"x": 4, "rectanglelabels": ["bag"]}]', {"hook", "bag"}),
        ('[{"x": 3, "kind": "hook"}]', None),
        ('{"hook": 1, "bag": 0}', None),
        ('{"tool": "ho', None),
    ],
)
def test_lists_as_programs_print_them(tmp_path, out, cell, expected):
    write_csv(tmp_path / "a.csv", [{"path": "a.png", "labels": cell}, {"path": "b.png", "labels": "hook"}])
    if expected is None:
        with pytest.raises(InputError, match=r"row 2: .* is not a list of class names"):
            imported("table", tmp_path, out)
    else:
        assert imported("table", tmp_path, out)[0]["a.png"][0] == expected


def test_the_video_column_tells_images_of_one_name_apart(tmp_path, out):
    put(tmp_path, {"a.csv": "video,image,labels\nvideo01,1.jpg,hook\nvideo02,1.jpg,bag\nvideo02,2.jpg,bag"})
    touch(tmp_path, ["video01/1.jpg", "video02/1.jpg", "video01/2.jpg"])
    assert labels_of(imported("table", tmp_path, out)[0]) == {
        "video01/1.jpg": {"hook"},
        "video02/1.jpg": {"bag"},
    }


@needs_av
def test_a_recording_is_found_by_its_whole_name(tmp_path, out):
    for name in ("a_video1", "b_video1"):
        save_video(tmp_path / f"{name}.mp4", 2)
    put(tmp_path, {"l.csv": "video,frame,labels\nA_vid01,0,hook\nb_video1.mp4,0,bag\nc_video1,1,bag"})
    assert labels_of(imported("table", tmp_path, out)[0]) == {
        "a_video1.mp4#0": {"hook"},
        "b_video1.mp4#0": {"bag"},
    }


@needs_av
def test_rows_that_number_the_frames_of_videos(tmp_path, out):
    for name in ("case1", "case2"):
        save_video(tmp_path / f"{name}.mp4", 10, rate=30)
    tables = {
        "paths": "path,frame,hook\ncase1.mp4,1,1\ncase2.mp4,1.000000000000000000e+01,0\ncase2.mp4,11,1",
        "videos": "video,frame,hook\nCase01,1,1\nCase02,10,0\nCase02,11,1",
    }
    put(tmp_path, {f"{name}/a.csv": text for name, text in tables.items()})
    put(
        tmp_path / "files",
        {"case1_labels.csv": "Frame,hook\n1,1", "case2_labels.csv": "Frame,hook\n10,0\n11,1"},
    )
    for source in (*tables, "files"):
        rows, said, _ = imported(
            "table", tmp_path / source, out, images=tmp_path, columns=Columns(first_frame=1)
        )
        assert labels_of(rows) == {"case1.mp4#0": {"hook"}, "case2.mp4#9": set()}
        assert "without a partner: 1 label rows" in said


def test_images_that_may_be_counted_otherwise_than_the_table_need_the_option(tmp_path, out):
    put(tmp_path, {"case1.csv": "\n".join(["frame,hook", *(f"{n},{n % 2}" for n in range(8))])})
    touch(tmp_path, [f"case1_{n}.png" for n in range(1, 9)])
    with pytest.raises(InputError, match="--numbering"):
        imported("table", tmp_path, out)
    rows, _, _ = imported("table", tmp_path, out, numbering="frame-from-1", every=3)
    assert labels_of(rows) == {"case1_1.png": set(), "case1_4.png": {"hook"}, "case1_7.png": set()}


TRIPLETS = [
    f"{tool},{verb},{target}"
    for tool in ("grasper", "hook")
    for verb in ("grasp", "cut")
    for target in ("liver", "cystic_duct", "gut")
]


def triplet_at(second):
    return second % len(TRIPLETS)


@pytest.fixture
def cholect(tmp_path):
    """CholecT45 and CholecT50 with the same labels: one triplet in each second."""
    seconds, tools = range(24), ("grasper", "hook")
    for kind, entries, number in (
        ("triplet", TRIPLETS, triplet_at),
        ("instrument", tools, lambda s: triplet_at(s) // 6),
    ):
        put(tmp_path, {f"t45/dict/{kind}.txt": "".join(f"{i}:{name}\n" for i, name in enumerate(entries))})
        rows = [",".join(map(str, [s, *(int(number(s) == i) for i in range(len(entries)))])) for s in seconds]
        put(tmp_path, {f"t45/{kind}/VID0{v}.txt": "\n".join(rows) for v in (1, 2, 3)})
    content = {
        "categories": {"triplet": dict(enumerate(TRIPLETS)), "instrument": dict(enumerate(tools))},
        "annotations": {s: [[triplet_at(s), triplet_at(s) // 6]] for s in seconds},
    }
    put(tmp_path, {f"t50/labels/VID0{v}.json": json.dumps(content) for v in (1, 2, 3)})
    touch(
        tmp_path,
        [
            f"{top}/VID0{v}/{s:06}.png"
            for top in ("t45/data", "t50/videos")
            for v in (1, 2, 3)
            for s in seconds
        ],
    )
    return tmp_path


@pytest.mark.parametrize("source", ["t45", "t45/instrument", "t50"])
def test_cholect45_and_cholect50_give_instruments(cholect, out, source):
    rows, _, names = imported("auto", cholect / source, out)
    assert names == ["grasper", "hook"] and len(rows) == 72
    assert all(
        labels == {names[triplet_at(int(path[-10:-4])) // 6]} for path, labels in labels_of(rows).items()
    )


@pytest.mark.parametrize("source", ["t45", "t50"])
def test_unseen_triplets_are_new_combinations_of_seen_parts(cholect, out, source):
    rows, _, names = imported("auto", cholect / source, out, triplets=True)
    assert names == [triplet.replace(",", " ") for triplet in TRIPLETS]
    assert all(labels == {names[triplet_at(int(path[-10:-4]))]} for path, labels in labels_of(rows).items())
    classes = read_classes(out.with_name("classes.csv"))
    seen = {
        part
        for name, group in zip(names, classes.groups, strict=True)
        if group == "seen"
        for part in name.split()
    }
    assert classes.groups.count("s2") > 1 and classes.groups.count("s1") != 1
    assert seen == set(" ".join(names).split())
    assert classes.phrases[4] == "The grasper is used to cut the cystic duct."


def heichole_table(frames, rate):
    """In second N, flag N is set."""
    return "\n".join(
        ",".join(map(str, [n, *(int(n // rate == i) for i in range(21))])) for n in range(frames)
    )


@needs_av
def test_heichole_takes_a_frame_a_second_at_each_video_s_own_rate(tmp_path, out):
    for number, rate in ((1, 25), (16, 50)):
        name = f"Annotations/Instrument/Hei-Chole{number}_Annotation_Instrument"
        put(tmp_path, {f"{name}.csv": heichole_table(3 * rate, rate), f"{name}_Detailed.csv": "0"})
        save_video(tmp_path / f"Videos/Full/HeiChole{number}.mp4", 3 * rate, rate=rate)
    touch(tmp_path, ["Videos/Full/HD/HeiChole1.mp4", "Videos/Skill/Hei-Chole1_calot.mp4"])
    rows, said, names = imported("auto", tmp_path, out)
    assert names[:3] == ["grasper", "clipper", "coagulation"] and names[6:] == ["stapler", "undefined shaft"]
    assert labels_of(rows) == {
        f"Videos/Full/HeiChole{number}.mp4#{second * rate}": {names[second]}
        for number, rate in ((1, 25), (16, 50))
        for second in range(3)
    }
    assert "kept 6 of these frames, one a second" in said and "HD/HeiChole1.mp4" in said


@pytest.mark.parametrize("rate", [25, 50])
def test_heichole_with_images_at_one_a_second(tmp_path, out, rate):
    put(tmp_path, {"Hei-Chole2_Annotation_Instrument.csv": heichole_table(7 * rate, rate)})
    touch(tmp_path, [f"Hei-Chole2/frame_{second + 1}.png" for second in range(7)])
    rows, _, names = imported("heichole", tmp_path, out)
    assert labels_of(rows) == {f"Hei-Chole2/frame_{second + 1}.png": {names[second]} for second in range(7)}


def test_a_table_of_another_width_is_one_problem(tmp_path, out):
    put(tmp_path, {"Hei-Chole2_Annotation_Instrument.csv": "0,1,0\n1,1,0"})
    with pytest.raises(InputError, match=r"row 1: has 3 cells; this format has 22 .*also in 1 more"):
        imported("heichole", tmp_path, out)


@needs_av
def test_cataracts_counts_from_one_and_leaves_out_disagreement(tmp_path, out):
    text = "\n".join(
        ["Frame,biomarker,Bonn forceps", *(f"{n},{int(n > 30)},{0.5 * (n == 31)}" for n in range(1, 61))]
    )
    put(tmp_path, {"ground_truth/train01.csv": text, "ground_truth/test01.csv": text})
    save_video(tmp_path / "videos/train01.mp4", 60, rate=30)
    touch(tmp_path, [f"images/test01/{n}.jpg" for n in range(1, 61)])
    rows, said, _ = imported("auto", tmp_path, out)
    assert rows == {
        "images/test01/1.jpg": (set(), "test01", "test"),
        "images/test01/32.jpg": ({"biomarker"}, "test01", "test"),
        "videos/train01.mp4#0": (set(), "train01", "train"),
        "videos/train01.mp4#31": ({"biomarker"}, "train01", "train"),
    }
    assert "2 cells that are 0.5 leave their rows out" in said


@needs_av
def test_surgtoolloc_gives_each_second_of_a_clip_its_tools(tmp_path, out):
    tools = (
        '"[needle driver, nan, needle driver, permanent cautery hook/spatula ]"',
        "\"['clip applier ', 'nan']\"",
        "[nan]",
    )
    put(
        tmp_path,
        {
            "labels.csv": "\n".join(
                [",clip_name,tools_present", *(f"{i},clip_00000{i},{tools[i % 3]}" for i in range(4))]
            )
        },
    )
    for number in (0, 1):
        save_video(tmp_path / f"video_clips/clip_00000{number}.mp4", 70, rate=60)
    touch(tmp_path, ["video_clips/clip_000002.mp4"])
    rows, said, names = imported("auto", tmp_path, out)
    assert names == ["clip applier", "needle driver", "permanent cautery hook/spatula"]
    assert labels_of(rows) == {
        f"video_clips/clip_00000{number}.mp4#{frame}": set(labels)
        for number, labels in enumerate((names[1:], names[:1]))
        for frame in (0, 60)
    }
    assert "1 label rows" in said and "1 unreadable videos: clip_000002.mp4" in said


def test_chexpert(tmp_path, out):
    header = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Fracture\n"
    paths = [
        f"{split}/patient0000{i}/study1/view1_frontal.jpg"
        for i, split in enumerate(("train", "train", "valid"))
    ]
    rows = [
        f"CheXpert-v1.0-small/{path},Male,50,Frontal,AP,,{flags}\n"
        for path, flags in zip(paths, ("1.0,", "-1.0,1.0", "0.0,0.0"), strict=True)
    ]
    put(
        tmp_path,
        {
            "train.csv": header + "".join(rows[:2]),
            "valid.csv": header + rows[2],
            "train_cheXbert.csv": header,
        },
    )
    touch(tmp_path, paths)
    rows, said, names = imported("auto", tmp_path, out)
    assert names == ["Edema", "Fracture"] and rows[paths[2]] == (set(), "patient00002", "val")
    assert [rows[path][0] for path in paths[:2]] == [{"Edema"}, {"Fracture"}]
    assert "1 cells that are -1 count as absent" in said
    assert imported("chexpert", tmp_path, out, columns=Columns(minus_one="present"))[0][paths[1]][0] == set(
        names
    )


def test_roboflow_s_classes_tables(tmp_path, out):
    header = "filename, Hook, Unlabeled, Bag\n"
    put(
        tmp_path,
        {"train/_classes.csv": header + "a.jpg, 1, 0, 1", "valid/_classes.csv": header + "a.jpg, 0, 1, 0"},
    )
    touch(tmp_path, ["train/a.jpg", "valid/a.jpg"])
    rows, _, names = imported("auto", tmp_path, out)
    assert rows == {"train/a.jpg": ({"Hook", "Bag"}, "", "train"), "valid/a.jpg": (set(), "", "val")}
    assert names == ["Hook", "Bag"]


def test_an_option_that_a_format_would_ignore_is_refused(tmp_path, out):
    for options in (
        {"triplets": True},
        {"every": 2},
        {"video_offset": 66},
        {"columns": Columns(blank="skip")},
        {"columns": Columns(path="a")},
    ):
        with pytest.raises(InputError, match="not for voc"):
            imported("voc", tmp_path, out, **options)


def test_auto_names_the_real_formats(real_data, capsys):
    for folder in (real_data / "formats").iterdir():
        assert recognise(folder) == folder.name
    assert main(["import", "auto", str(real_data / "m2cai16")]) == 0
    assert capsys.readouterr().out == "format: voc\n"
