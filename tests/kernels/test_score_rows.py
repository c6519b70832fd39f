import numpy as np
import pytest

from endoshot import _native
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frames import read_frames
from endoshot.loaders.tables.scores import ROWS, read_written_scores, write_scores


def test_rows_are_written_and_read_as_python_does():
    values = np.random.default_rng(0).integers(0, 2**64, (300, 3), np.uint64).view(np.float64)
    values[~np.isfinite(values)] = 0
    values[:3] = [[0, -0.0, 1], [1e-5, 123456789, 1234567890], [0.1, -1e-4, 0.9999999995]]
    starts = b"".join(b"%d.jpg,7\0" % row for row in range(300))
    text = _native.format_score_rows(starts, values)
    assert text == b"".join(b"%d.jpg,7,%.9g,%.9g,%.9g\n" % (i, *row) for i, row in enumerate(values))
    assert _native.parse_score_rows(starts, text, read := np.empty_like(values))
    assert read.tolist() == [list(map(float, line.split(b",")[2:])) for line in text.splitlines()]


def test_no_other_text_is_taken():
    starts, text, read = b"a\0b\0", b"a,1,2.5\nb,-3,4e-05\n", np.empty((2, 2))
    cut = [text[:end] for end in range(len(text))]
    changed = [
        text.replace(*pair) for pair in ((b"b", b"c"), (b"2.5", b"2,5"), (b"-3", b""), (b"\n", b"\r\n"))
    ]
    assert not any(_native.parse_score_rows(starts, other, read) for other in (*cut, *changed, text + b"c"))
    with pytest.raises(ValueError, match="needs a start"):
        _native.format_score_rows(b"a\0", read)


def test_a_table_of_several_pieces(tmp_path):
    (tmp_path / "f.csv").write_text(
        "path,frame,labels,split\n" + "".join(f"v.mp4,{i},,test\n" for i in range(ROWS + 1))
    )
    frames = read_frames(tmp_path / "f.csv", Classes(("Hook",), ("seen",), ("",)))
    values = np.arange(ROWS + 1, dtype=np.float32)[:, None]
    write_scores(tmp_path / "s.csv", frames.paths, frames.numbers, ["Hook"], values)
    assert (tmp_path / "s.csv").read_text().endswith(f"\nv.mp4,{ROWS},{ROWS}\n")
    assert np.array_equal(read_written_scores(tmp_path / "s.csv", ["Hook"], frames), values)


@pytest.mark.parametrize("shape", [(1, 2), (3, 2), (2, 1), (2, 3)])
def test_scores_that_do_not_fit_the_frames_and_classes_are_not_written(tmp_path, shape):
    with pytest.raises(ValueError, match="for 2 frames and 2 classes"):
        write_scores(tmp_path / "s.csv", ["a.jpg", "b.jpg"], [None, None], ["Hook", "Bag"], np.zeros(shape))
    assert not list(tmp_path.iterdir())
