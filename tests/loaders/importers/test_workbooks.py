"""Excel workbooks, wherever a table is read."""

import datetime

import pytest
from label_files import imported, labels_of, touch
from pictures import needs_av, save_video

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns, import_dataset
from endoshot.loaders.tables.classes import Classes, read_classes
from endoshot.loaders.tables.frames import read_frames

openpyxl = pytest.importorskip("openpyxl")
HOOK = Classes(("Hook",), ("seen",), ("",))


def save_workbook(path, **sheets):
    """A cell is a value, or a value and its number format. The sheet `hidden` is hidden."""
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = format
    book.save(path)
    return path


def test_cells_read_as_the_spreadsheet_shows_them(tmp_path, out):
    rows = [["Tools, by hand"], [], ["Image", "Hook", "Bag"], [(7, "000"), True, 0.0], [], ["b, c.png", 0, 1]]
    save_workbook(tmp_path / "l.xlsx", tools=rows, hidden=rows, notes=[["ask again"]])
    touch(tmp_path, ["007.png", "b, c.png", "~$l.xlsx"])
    rows, said, _ = imported("table", tmp_path, out)
    assert labels_of(rows) == {"007.png": {"Hook"}, "b, c.png": {"Bag"}}
    assert "sheets not read, as they lack columns of the others: notes\n" in said


def test_a_sheet_that_is_called_as_a_split_gives_it(tmp_path, out):
    videos = {"Train": (1, 2), "val": (3,), "test": (4, 5, 6)}
    sheets = {name: [["image", "Hook"], *([f"v0{n}_1.png", 1] for n in own)] for name, own in videos.items()}
    touch(tmp_path, [f"v0{n}_1.png" for n in range(1, 7)])
    rows, _, _ = imported("table", save_workbook(tmp_path / "l.xlsx", **sheets), out)
    assert [split for *_, split in rows.values()] == ["train", "train", "val", "test", "test", "test"]


@needs_av
def test_a_sheet_of_intervals_for_each_video(tmp_path, out):
    header = ["Instrument", "Start", "End"]
    save_workbook(
        tmp_path / "l.xlsx",
        op1=[
            header,
            ["hook", (datetime.time(0, 0, 1), "h:mm:ss"), (datetime.time(0, 0, 2, 500_000), "mm:ss.0")],
            ["bag", (datetime.timedelta(seconds=2), "[h]:mm:ss"), 3.5],
        ],
        # Excel stores a typed 0:03 as three minutes.
        op2=[header, ["hook", (datetime.time(0, 3), "h:mm"), "0:04"], [None, 0, 1]],
        op9=[header, ["hook", 0, 1]],
    )
    for name in ("op1", "op2"):
        save_video(tmp_path / f"{name}.mp4", 8, rate=2)
    rows, said, _ = imported("table", tmp_path, out, columns=Columns(labels="instrument"))
    shown = {"op1": ["", "hook", "hook bag", "bag"], "op2": ["", "", "", "hook"]}
    assert labels_of(rows) == {
        f"{name}.mp4#{2 * second}": set(labels.split())
        for name, own in shown.items()
        for second, labels in enumerate(own)
    }
    assert f"name no class, first {tmp_path / 'l.xlsx'}, sheet op2, row 3\n" in said + "\n"
    assert "no video file found for op9" in said


def test_a_run_s_own_tables(tmp_path):
    classes = read_classes(save_workbook(tmp_path / "c.xlsx", a=[["name", "group"], ["Hook", "seen"]]))
    rows = [["path", "frame", "split", "labels"], ["a.mp4", 25.0, "test", "hook"], ["b.png", None, "val"]]
    frames = read_frames(save_workbook(tmp_path / "f.xlsx", a=rows), classes)
    assert frames.numbers == [25, None] and frames.labels.tolist() == [[True], [False]]
    with pytest.raises(InputError, match="the sheets a and b both hold such a table"):
        read_frames(save_workbook(tmp_path / "f.xlsx", a=rows, b=rows), classes)


def test_a_damaged_or_huge_workbook_is_refused(tmp_path, out, monkeypatch):
    path = save_workbook(tmp_path / "l.xlsx", a=[["path", "labels"], ["a.png", "hook"]])
    with pytest.raises(InputError, match="written as CSV"):
        import_dataset("table", path, tmp_path / "frames.xlsx")
    monkeypatch.setattr("endoshot.loaders.tables.csv_io.MAX_BYTES", 5000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        import_dataset("table", path, out)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="not a whole Excel workbook"):
        import_dataset("table", path, out)


def test_a_merged_cell_holds_in_all_its_rows(tmp_path):
    rows = [["Frames"], ["path", "labels", "video", "split"], ["a.png", "Hook", "op1", "train"]]
    rows += [["b.png", None, None, "train"], [], ["c.png", None, None, "train"]]
    book = openpyxl.load_workbook(path := save_workbook(tmp_path / "f.xlsx", frames=rows))
    for cells in ("A1:D1", "B3:B5", "C3:C6"):
        book["frames"].merge_cells(cells)
    book.save(path)
    frames = read_frames(path, HOOK)
    assert (frames.labels[:, 0].tolist(), frames.videos) == ([True, True, False], ["op1"] * 3)


def test_no_sheet_of_frames_is_passed_over(tmp_path):
    wide, narrow = (
        [["path", "frame", "labels", "split"], ["a.png", None, "Hook", "val"]],
        [["path", "labels"]],
    )
    with pytest.raises(InputError, match="the sheets a and b both hold such a table"):
        read_frames(save_workbook(tmp_path / "f.xlsx", a=wide, b=narrow), HOOK)
    counts = [["split", "video", "frame", "labels", "Hook"], ["val", 1, 1, 1, 1]]
    assert read_frames(save_workbook(tmp_path / "f.xlsx", counts=counts, a=wide), HOOK).paths == ["a.png"]


def test_a_formula_without_a_result_is_no_empty_cell(tmp_path):
    path = save_workbook(tmp_path / "f.xlsx", a=[["path", "labels", "split"], ["a.png", '=T("Hook")', "val"]])
    with pytest.raises(InputError, match="row 2: a formula has no saved result"):
        read_frames(path, HOOK)
    rows = [["path", "labels", "split", "note"], ["a.png", "Hook", "val", "=1+1"]]
    assert len(read_frames(save_workbook(path, sums=[["=1+1"]], a=rows), HOOK)) == 1
