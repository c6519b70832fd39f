import bz2
import csv
import gzip
import lzma
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import endoshot
from endoshot.loaders.common.errors import InputError, refuse
from endoshot.loaders.source import Source
from endoshot.loaders.tables import csv_io
from endoshot.loaders.tables.classes import Classes, class_key, read_classes, sentences, write_classes
from endoshot.loaders.tables.csv_io import text_lines, write_table
from endoshot.loaders.tables.data_frames import table_file
from endoshot.loaders.tables.frames import join_frames, read_frames, write_frames
from endoshot.loaders.tables.scores import match_frames, read_scores, read_written_scores, write_scores

CLASSES = Classes(("Grasper", "SpecimenBag", "NA"), ("seen", "s1", "s2"), ("Two jaws, blunt.", "", "Né"))
CLEAN = "path,labels,video,split\nd/é.jpg,Grasper|NA,v1,train\nd/b.jpg,,v1,val\nd/c.jpg,SpecimenBag,v2,test\n"
FLAGS = "path,Grasper,specimen bag,na,video,split\nd/é.jpg,1,0,1,v1,train\nd/b.jpg,0,0,0,v1,val\n"
FLAGS += "d/c.jpg,0,1,0,v2,test\n"


@pytest.fixture
def save(tmp_path):
    def save(text, name="frames.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def named(*names):
    return Classes(names, ("seen",) * len(names), ("",) * len(names))


def message(function, *arguments):
    with pytest.raises(InputError) as error:
        function(*arguments)
    return str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , ").replace("|", " | "),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        "Frames, by path\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("d/", "d\\"),
        CLEAN.replace("path", "PATH").replace("train", "Train").replace("SpecimenBag", "specimen_bag"),
        CLEAN.replace("val\n", "val\npath,labels,video,split\n"),
        FLAGS,
        FLAGS.replace(",1", ",1.0").replace(",0", ",0.0"),
        FLAGS.replace(",1", ",1.000e+00").replace(",0", ",0E+00"),
        FLAGS.replace(",1", ",TRUE").replace(",0", ",False"),
        FLAGS.replace(",", ";").replace(";1", ";1,0"),
    ],
)
def test_saved_forms_read_alike(save, tmp_path, text):
    frames = read_frames(save(text), CLASSES)
    assert [frames.source(i) for i in range(3)] == [Source(tmp_path / "d" / f"{n}.jpg") for n in "ébc"]
    assert frames.labels.tolist() == [[True, False, True], [False] * 3, [False, True, False]]
    assert frames.splits.tolist() == ["train", "val", "test"]
    assert frames.videos == ["v1", "v1", "v2"]


def test_all_problems_are_listed_with_their_rows(save):
    rows = [
        "a.jpg,,Hook,train",
        "b.jpg,,,dev",
        ",,,val",
        "c.mp4,,,val",
        "c.mp4,1.000,,val",
        "d.jpg,,NA,val,x",
    ]
    rows += ["e.jpg,,,train", ".\\x\\..\\e.jpg,,,test", "f.jpg,,,test", "f.jpg,,,test", "e.jpg,,NA,train"]
    text = message(read_frames, save("A title\npath,frame,labels,split\n" + "\n".join(rows)), CLASSES)
    for expected in [
        "9 problems",
        "frames.csv, row 3: unknown class 'Hook'",
        "row 4: unknown split 'dev'",
        "row 5: the path is empty",
        "row 6: c.mp4 is a video",
        "row 7: frame '1.000'",
        "row 8: more cells",
        "e.jpg is in two splits: test here and train in row 9",
        "row 12: f.jpg would be scored twice",
        "row 13: e.jpg is listed twice, with other labels",
    ]:
        assert expected in text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("path,labels,split\n", "lists no frames"),
        ("path,labels\na.jpg,NA\n", "no column 'split'"),
        ("path,split\na.jpg,val\n", "no column 'labels'"),
        ("path,Grasper,NA,split\na.jpg,1,0,val\n", "no column 'SpecimenBag'"),
        ("path,labels,split,Split\na.jpg,,val,test\n", "2 columns are called 'split'"),
        (FLAGS.replace("1,0,1", "1,,2"), "column 'NA' holds '2'"),
        ('path,labels,split,note\na.jpg,,val,"5 mm\nb.jpg,,val,\n', "row 2: a quote is never closed"),
        ('path,labels,split\na.jpg,"' + "x" * 200_000, "row 2: a quote is never closed"),
        ("a.jpg,Hook,val\n", "no header"),
    ],
    ids=range(10),
)
def test_unusable_tables_name_the_cause(save, text, cause):
    assert cause in message(read_frames, save(text), CLASSES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(save, encoding):
    assert "UTF-8" in message(read_frames, save(CLEAN, encoding=encoding), CLASSES)


def test_limits(save, monkeypatch):
    many = save("name,group\n" + "".join(f"c{i},seen\n" for i in range(1025)), "classes.csv")
    assert "row 1026: more classes than the limit" in message(read_classes, many)
    monkeypatch.setattr(csv_io, "MAX_ROWS", 3)
    assert "limit of 3" in message(read_frames, save(CLEAN), CLASSES)
    monkeypatch.setattr(csv_io, "MAX_BYTES", 10)
    assert "the limit is 10" in message(read_frames, save(CLEAN), CLASSES)


def test_frames_round_trip(save, tmp_path):
    text = "path,frame,labels,video,split\n=a.jpg,7,-x|None,@v,train\nv.mp4,0,,,test\nv.mp4,25.0,None,,test\n"
    classes = named("-x", "None")
    frames = read_frames(save(text), classes, tmp_path / "root")
    assert frames.source(2) == Source(tmp_path / "root" / "v.mp4", 25)
    write_frames(tmp_path / "out.csv", frames.take([2, 0]), classes)
    again = read_frames(tmp_path / "out.csv", classes)
    assert (again.paths, again.numbers, again.videos) == (["v.mp4", "=a.jpg"], [25, None], ["", "@v"])
    assert again.labels.tolist() == [[False, True], [True, True]]
    assert again.where(1).endswith("out.csv, row 3")
    assert again.origins == ["25.0", "7"]
    assert join_frames([again, replace(again, origins=[])]).origins == ["25.0", "7", "25", ""]
    assert frames.take([]).labels.shape == (0, 2)
    assert read_frames(save("path,frame,labels,split\na.ppm,25,,test\n"), classes).numbers == [None]


@pytest.mark.parametrize("name", ["path", "frame", "split", "video", "labels"])
@pytest.mark.parametrize("source", [("a.jpg", None), ("a.mp4", 3)])
def test_a_class_may_be_named_like_a_column(save, tmp_path, name, source):
    classes, (path, number) = named(name, "Hook"), source
    start = f"{path},{number or ''},v,test"
    for text in (f"labels\n{start},{name}", f"{name},Hook\n{start},1,0"):
        frames = read_frames(save(f"path,frame,video,split,{text}"), classes)
        assert (frames.labels.tolist(), frames.numbers, frames.videos) == ([[True, False]], [number], ["v"])
    write_scores(tmp_path / "s.csv", [path], [number], classes.names, np.array([[0.5, -1]]))
    scores = read_scores(tmp_path / "s.csv", classes)
    assert (scores.paths, scores.numbers, scores.values.tolist()) == ([path], [number], [[0.5, -1]])


def test_classes(save, tmp_path):
    write_classes(tmp_path / "c.csv", CLASSES)
    assert read_classes(tmp_path / "c.csv") == CLASSES
    assert read_classes(save("Name;Group\nA;S1-UC\nB; s2 uc\n")).groups == ("s1", "s2")
    assert read_classes(save("name\nNone\n"), need_groups=False) == Classes(("None",), ("s2",), ("",))
    assert "control character" in message(read_classes, save("name,group\nHook\0,seen\n"))
    assert class_key("Cre\u0300me-Bag") == class_key("crème bag")
    text = message(
        read_classes, save("name,group,phrase\nA b,seen,\na_B,new,\n,s1,\nx|y,s1,\nC,s1,so, long\n")
    )
    for cause in ["same class as row 2", "unknown group 'new'", "has no name", "contains '|'", "put quotes"]:
        assert cause in text


def test_further_rows_give_a_class_more_sentences(save, tmp_path):
    classes = read_classes(
        save("name,group,phrase\nHook,seen,One.\nBag,s1,Two.\nhook,,Three.\nHOOK,Seen,Four.\n")
    )
    assert (classes.names, classes.groups) == (("Hook", "Bag"), ("seen", "s1"))
    assert list(map(sentences, classes.phrases)) == [["One.", "Three.", "Four."], ["Two."]]
    write_classes(tmp_path / "c.csv", classes)
    assert read_classes(tmp_path / "c.csv") == classes
    for row in ("Hook,s1,Two.", "Hook,seen,One.", "Hook,seen,"):
        assert "same class as row 2" in message(
            read_classes, save(f"name,group,phrase\nHook,seen,One.\n{row}\n")
        )


def test_formulas_are_neutralised_and_numbers_are_not():
    row = ["=1+1", "+a", "-a", "@a", " =a", -0.5, np.float32(-0.1), "-2", None, float("nan"), "a;=b"]
    assert csv_io.format_table(["h"], [row]) == "h\n'=1+1,'+a,'-a,'@a,' =a,-0.5,-0.1,-2,,,\"a;=b\"\n"


@given(st.lists(st.text("'=+-@\",;\n aé1").map(str.strip), min_size=1, max_size=8))
def test_text_survives_writing_and_reading(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    csv_io.write_table(path, ["key", "text"], [["k", cell] for cell in cells])
    assert [row[1] for _, row in csv_io.open_table(path, ["key", "text"]).rows()] == cells
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(row[1].startswith(("=", "@")) for row in csv.reader(file))


def test_joining_tables_keeps_their_folds_and_writes_over_no_other_table(tmp_path, monkeypatch, capsys):
    def join(*names):
        monkeypatch.setattr(
            sys, "argv", ["", *(str(tmp_path / f"{name}.csv") for name in ("classes", *names))]
        )
        runpy.run_path(str(Path(__file__).parents[2] / "scripts/join_tables.py"))

    (tmp_path / "classes.csv").write_text("name,group\nGrasper,seen\n")
    (tmp_path / "a.csv").write_text("path,labels,split,fold\na.png,Grasper,train,1\n")
    (tmp_path / "c.csv").write_text("path,labels,split\nc.png,Grasper,train\n")
    (tmp_path / "b.csv").write_text("path,labels,split,fold\nb.png,Grasper,train,3\n")
    with pytest.raises(SystemExit, match="holds another table"):
        join("a", "b")
    for _ in range(2):
        join("both", "a", "b")
    assert read_frames(tmp_path / "both.csv", CLASSES).paths == [
        str(tmp_path / f"{name}.png") for name in "ab"
    ]
    assert read_frames(tmp_path / "both.csv", CLASSES, with_splits=False).folds == ["1", "3"]
    join("mixed", "a", "c")
    assert not read_frames(tmp_path / "mixed.csv", CLASSES, with_splits=False).folds
    assert "Only some tables have the column 'fold'" in capsys.readouterr().err


def test_scores_keep_every_float32(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**32, (300, 3), np.uint32).view(np.float32)
    values[~np.isfinite(values)] = 0
    write_scores(tmp_path / "s.csv", [f"{i}.jpg" for i in range(300)], [None] * 300, CLASSES.names, values)
    assert (tmp_path / "s.csv").read_text().startswith("path,Grasper,SpecimenBag,NA\n")
    assert np.array_equal(read_scores(tmp_path / "s.csv", CLASSES).values.astype(np.float32), values)


def test_scores_meet_their_frames_by_name(save):
    frames = read_frames(save(CLEAN), CLASSES)
    text = "na;Path;grasper;specimen_bag\n3;d\\c.jpg;1,5;-2e-1\n0;./d/b.jpg;0;0\n"
    scores = read_scores(save(text, "s.csv"), CLASSES)
    assert scores.values[0].tolist() == [1.5, -0.2, 3]
    assert match_frames(scores, frames).tolist() == [2, 1]
    scores = read_scores(save(text + "0;d/b.jpg;0;0\n0;x.jpg;0;0\n", "s.csv"), CLASSES)
    problems = message(match_frames, scores, frames)
    assert "row 4: d/b.jpg repeats" in problems
    assert "row 5: x.jpg is not in" in problems
    for bad in ("nan", "inf", "", "high"):
        assert "row 2: column 'grasper'" in message(read_scores, save(text.replace("1,5", bad)), CLASSES)


def test_one_cause_is_one_problem_with_a_count(tmp_path):
    (tmp_path / "c.csv").write_text("name,group\nEdema,seen\nMass,seen\n")
    rows = [f"{i}.png,{('', '-1.0', '1.0')[i % 3]},{'1' if i else ''},train" for i in range(3000)]
    (tmp_path / "f.csv").write_text("\n".join(["Path,Edema,Mass,split", *rows]))
    edema, mass, *missing = endoshot.check(tmp_path / "f.csv", tmp_path / "c.csv").problems
    assert (
        "row 2: column 'Edema'" in edema
        and "also in 1,999 more: row 3, row 5" in edema
        and "import table" in edema
    )
    assert "row 2: column 'Mass'" in mass and len(missing) == 1000
    with pytest.raises(
        InputError, match=r"(?s)^1,002 problems:.*Edema.*Mass.*and 995 more of this kind$"
    ) as caught:
        refuse([edema, mass, *missing])
    assert len(str(caught.value).splitlines()) == 9


@pytest.mark.parametrize(("ending", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_table_is_written_as_its_ending_says(tmp_path, ending, module):
    table, again, scores = (tmp_path / f"{name}.csv.{ending}" for name in "abc")
    for path in (table, again):
        write_table(path, ["name"], [["caf\xe9"]])
    write_scores(scores, ["a.png"], [None], ["Hook"], np.array([[0.5]]))
    assert module.decompress(table.read_bytes()).decode() == "name\ncaf\xe9\n"
    assert module.decompress(scores.read_bytes()) == b"path,Hook\na.png,0.5\n"
    assert again.read_bytes() == table.read_bytes()


@pytest.mark.parametrize("name", ["a.xlsx", "a.ODS", "a.zip", "a.tar.gz"])
def test_a_table_is_not_written_under_the_ending_of_another_format(tmp_path, name):
    with pytest.raises(InputError, match="written as CSV"):
        write_table(tmp_path / name, ["name"], [["Hook"]])
    assert not (tmp_path / name).exists()


def test_compressed_tables_are_read_within_the_same_limits(tmp_path, monkeypatch):
    text = "name\ncaf\xe9\n"
    for name, compress in (("a.csv.GZ", gzip.compress), ("a.csv.xz", lzma.compress)):
        (tmp_path / name).write_bytes(compress(text.encode()))
        assert "".join(text_lines(tmp_path / name)) == text
    monkeypatch.setattr("endoshot.loaders.tables.csv_io.MAX_BYTES", 5000)
    for name, content, cause in [
        ("cut.csv.gz", gzip.compress(text.encode())[:-9], r"not a whole \.gz file"),
        ("large.csv.gz", gzip.compress(bytes(10**6)), "unpacks to more than the limit"),
        ("latin.csv", text.encode("latin-1"), "row 2: not UTF-8"),
        ("a.zip", b"PK", "unpack it"),
        ("a.xls", b"PK", "is a workbook"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=cause):
            list(text_lines(tmp_path / name))


@pytest.mark.parametrize("last", ["c.jpg,", "c.mp4,7"])
def test_the_quick_reader_gives_the_same_scores_or_leaves_the_table_to_the_other(save, tmp_path, last):
    rows = ['"a, ""1"".jpg",', "#é b.jpg,", last]
    frames = read_frames(save("path,frame,labels,split\n" + "".join(f"{r},,test\n" for r in rows)), CLASSES)
    path, values = tmp_path / "s.csv", np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    write_scores(path, frames.paths, frames.numbers, CLASSES.names, values)
    assert np.array_equal(read_written_scores(path, CLASSES.names, frames), read_scores(path, CLASSES).values)
    header, *lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    for altered in (lines[::-1], lines[:2], [], [*lines[:2], lines[2].rpartition(",")[0] + ",nan\n"]):
        path.write_text("".join([header, *altered]), encoding="utf-8")
        assert read_written_scores(path, CLASSES.names, frames) is None


@pytest.mark.parametrize("second", ['"A sharp hook"', '"Sharp, thin"', "A hook"])
def test_a_quote_left_open_swallows_no_row(save, second):
    text = f'name,group,phrase,note\nGrasper,seen,"A long, thin shaft\nHook,seen,{second}\n'
    assert "row 2: a quote is never closed" in message(read_classes, save(text))
    assert "row 2: a quote is never closed" in message(read_classes, save(text.partition("\nHook")[0]))
    closed = read_classes(save(text.replace("shaft\n", 'shaft" \n') + 'Bag,s1,"Two\nlines"\n'))
    assert closed.phrases == ("A long, thin shaft", second.strip('"'), "Two lines")


def test_a_table_above_a_wider_one_is_no_title(save):
    text = "name,group\nGrasper,seen\nname,group,phrase\nHook,s2,A hook\n"
    assert "row 4: more cells than the header's 2" in message(read_classes, save(text))
    counts = "split,Grasper,NA\ntrain,1,1\n\n"
    assert len(read_frames(save(counts + CLEAN), CLASSES)) == 3


def test_other_usual_names_of_the_optional_columns(save):
    for name in ("video_id", "Video Name", "PatientID"):
        path = save(CLEAN.replace("video", name))
        assert read_frames(path, CLASSES).videos == ["v1", "v1", "v2"]
        assert read_frames(path, CLASSES, as_written=True).videos == [""] * 3
    both = save("path,labels,video,patient,split\na.png,,,p1,val\nb.png,,v2,p1,val\n")
    assert read_frames(both, CLASSES).videos == ["p1", "v2"]
    unknown = save("path,labels,patient,split\na.png,,NA,val\nb.png,,Anonymous,val\nc.png,,p1,val\n")
    assert read_frames(unknown, CLASSES).videos == ["", "", "p1"]
    assert read_frames(save("path,patient,split\na.png,1,val\n"), named("Patient")).videos == [""]
    for name in ("phrases", "Sentence"):
        assert read_classes(save(f"name,group,{name}\nHook,seen,One.\n")).phrases == ("One.",)


def test_numbers_as_r_and_a_german_spreadsheet_write_them(save):
    assert read_frames(save("path,frame,labels,split\nv.mp4,2e+05,,val\n"), CLASSES).numbers == [200_000]
    assert read_scores(save('path,a\nv.jpg,"0,25"\n'), named("a")).values.tolist() == [[0.25]]


def test_a_data_frame_with_lists_or_a_grouped_index():
    pandas = pytest.importorskip("pandas")
    classes = pandas.DataFrame({"name": ["a", "b"], "group": "seen", "Phrase": [["One.", "Two."], "Three."]})
    grouped = classes.assign(site="x").set_index("site").set_index("group", drop=False, append=True)
    for table in (classes, grouped, classes.set_index("name")):
        assert list(map(sentences, read_classes(table_file(table)).phrases)) == [["One.", "Two."], ["Three."]]
