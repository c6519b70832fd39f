import numpy as np
import pytest
from pictures import save_video
from tiny import write_csv

from endoshot.engine.model import context
from endoshot.engine.model.context import Context
from endoshot.engine.model.moments import unit
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.frame_seconds import APART, recordings
from endoshot.loaders.tables.frames import read_frames


@pytest.fixture
def video():
    random = np.random.default_rng(0)
    return (
        random.permutation(200)[:90].astype(float),
        random.normal(size=(90, 6)),
        random.normal(size=(90, 3)),
    )


def test_it_is_the_dense_formula(video, monkeypatch):
    monkeypatch.setattr(context, "ROWS", 32)
    seconds, features, scores = video
    centred = unit(unit(features) - unit(features).mean(0))
    alike = centred @ centred.T - 2 * np.eye(90)
    links = np.where(alike >= np.sort(alike)[:, [-context.NEIGHBOURS]], alike.clip(0) ** 3, 0)
    links = (links + links.T) / (links + links.T).sum(1, keepdims=True)
    spread = (1 - context.SPREAD) * np.linalg.solve(np.eye(90) - context.SPREAD * links, scores)
    near = np.exp(-0.5 * ((seconds[:, None] - seconds) / context.SECONDS) ** 2)
    right = near / near.sum(1, keepdims=True) @ spread
    np.testing.assert_allclose(Context(seconds, features)(scores), right, atol=2e-3)


@pytest.mark.parametrize("frames", [1, 2, 90])
@pytest.mark.parametrize("with_features", [True, False])
def test_constant_scores_stay_also_in_a_video_with_more_frames_than_anchors(
    video, monkeypatch, frames, with_features
):
    monkeypatch.setattr(context, "ANCHORS", 16)
    mixed = Context(video[0][:frames], video[1][:frames] if with_features else None)(
        np.full((2, frames, 3), -4.0)
    )
    np.testing.assert_allclose(mixed, np.full((2, frames, 3), -4.0))


def test_the_order_of_the_rows_does_not_matter(video):
    (seconds, features, scores), order = video, np.random.default_rng(1).permutation(90)
    shuffled = Context(seconds[order], features[order])(scores[order])
    np.testing.assert_allclose(shuffled, Context(seconds, features)(scores)[order], atol=1e-5)


def seconds_of(folder, paths, frames=None):
    rows = [{"path": path, "video": "a", "labels": ""} for path in paths]
    write_csv(
        folder / "t.csv",
        [row | {"frame": n} for row, n in zip(rows, frames, strict=True)] if frames else rows,
    )
    table = read_frames(folder / "t.csv", Classes(("Hook",), ("seen",), ("",)), with_splits=False)
    [(_, seconds)] = recordings(table.take([*range(len(rows))]), np.arange(len(rows)))
    return seconds.tolist()


@pytest.mark.parametrize(
    ("paths", "frames", "right"),
    [
        (["v01_002075.jpg", "v01_002000.jpg", "v01_002025.jpg"], None, [3, 0, 1]),
        (["7/1.jp2", "7/2.jp2", "7/10.jp2"], None, [0, 1, 9]),
        (["0.png", "600.png"], None, [0, 10]),
        (["c.png", "b9.png", "a.png"], [50, 100, 25], [1, 3, 0]),
        (["0.png", "24.png", "25.png", "75.png"], [0, 0, 1, 3], [0, 0, 1, 3]),
        (["clip1_5.png", "clip1_6.png", "clip2_5.png"], None, [0, 1, 1 + APART]),
        (["part1/5.png", "part1/6.png", "part2/5.png"], None, [0, 1, 1 + APART]),
        (["v1_chunk1/5.png", "v1_chunk1/6.png", "v1_chunk2/5.png"], None, [0, 1, 1 + APART]),
        (["t50_VID01_0.png", "t50_VID01_1.png", "seg8k_video01_0.png"], None, [0, 1, 1 + APART]),
        (["v6_25_jpg.rf.3f9a7.jpg", "v6_50_jpg.rf.b81.jpg"], None, [0, 1]),
        (["03ff8757-v1_5.jpg", "a9c01b22-v1_6.jpg"], None, [0, 1]),
        (["clip_5.png", "hook_6.png", "clip_7.png"], None, [0, 1, 2]),
        (["video01_5.png", "VID1_6.png"], None, [0, 1]),
        (["P1/video2/5.png", "P1/video2/6.png", "P1/video3/7.png"], None, [0, 1, 1 + APART]),
        (["P1_vid2_5.png", "P1_vid2_6.png", "P1_vid3_5.png"], None, [0, 1, 1 + APART]),
        (["video2/a.png", "video2/b.png", "video3/a.png"], [5, 6, 5], [0, 1, 1 + APART]),
        (["video01/video01_5.png", "Hook/video01_6.png", "video01/video01_7.png"], None, [0, 1, 2]),
        (["video01/5.png", "extra/6.png", "video01/7.png"], None, [0, 1, 2]),
        (["video_5_1.png", "video_6_1.png", "video_7_1.png"], [5, 6, 7], [0, 1, 2]),
        (["video2/5.png", "video2/6.png", "clip2/7.png"], None, [0, 1, 1 + APART]),
        (["clip1/a.png", "clip1/b.png", "clip2/a.png"], [5, 6, 7], [0, 1, 2]),
        (["video_05.png", "video_06.png", "video_08.png"], None, [0, 1, 3]),
        (["video_05.png", "video_06.png", "video_08.png"], [5, 6, 8], [0, 1, 3]),
        (["3_v1_a.png", "0_v1_b.png", "3_v1_c.png"], [5, 6, 7], [0, 1, 2]),
        (["Clip_1/0.png", "Clip_1/25.png", "Clip_2/1.png"], None, [0, 1, 1 + APART]),
        (["Hook/v1_5.png", "Bag/v1_6.png", "Hook/v1_7.png"], None, [0, 1, 2]),
        (["0/v1_5.png", "1/v1_6.png", "0/v1_7.png"], None, [0, 1, 2]),
        (["5_hook.png", "bag_6.png", "hook_7.png", "hook_7.png"], None, [0, 1, 2, 2]),
    ],
)
def test_an_images_time_comes_from_its_number(tmp_path, paths, frames, right):
    assert seconds_of(tmp_path, paths, frames) == right


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["Hook/1.png", "Hook/2.png", "Bag/1.png"], "row 4: .* Bag/1 has the same number as Hook/1"),
        (["0/1.png", "0/2.png", "3/1.png"], "3/1 has the same number as 0/1"),
        (["0_v1_5.png", "3_v1_6.png"], "3_v1_6 and 0_v1_5 differ in a number before their last"),
        (["v1_5_0.png", "v1_6_3.png"], "differ in a number"),
        (["video_5_0.png", "video_6_3.png"], "differ in a number"),
        (["clip_1_5.png", "hook_1_6.png"], "differ in a number"),
        (["5.png", "7/a.png"], "7/a.png has no number in its name"),
    ],
)
def test_a_number_that_may_be_a_class_s_parts_no_video(tmp_path, paths, cause):
    with pytest.raises(InputError, match=cause):
        seconds_of(tmp_path, paths)


def test_a_video_files_frames_have_its_times(tmp_path):
    pytest.importorskip("av")
    save_video(tmp_path / "a.mp4", rate=10)
    assert seconds_of(tmp_path, ["a.mp4"] * 3, [30, 5, 6]) == pytest.approx([3, 0.5, 0.6])
