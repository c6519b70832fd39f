"""mAP, the jackknife's values, thresholds, and the order of frames in time."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from endoshot.engine.metrics import EVERY_GROUP, EVERY_METRIC, GroundTruth, evaluate, evaluate_all, reference
from endoshot.engine.metrics.decisions import best_threshold, choose_thresholds
from endoshot.engine.metrics.left_out import without_each_block
from endoshot.engine.report.chance import every_chance
from endoshot.kernels.average_precision import average_precision
from endoshot.kernels.rank_areas import rank
from endoshot.loaders.tables.frame_order import time_order, video_numbers
from endoshot.loaders.tables.frames import Frames

pytestmark = pytest.mark.filterwarnings("error")
GROUPS = ("seen", "s2", "seen", "s1", "s1", "s2")


def operands(scores, truth):
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(truth, dtype=torch.uint8)


@pytest.fixture
def data():
    random = np.random.default_rng(0)
    truth, videos = random.random((90, 6)) < 0.3, random.permutation(90) % 7
    truth[videos != 2, 3], truth[:, 5] = False, False
    return (3 * (truth + random.normal(size=(2, 90, 6)))).round().astype(np.float32), truth, videos


@pytest.mark.parametrize("named", [True, False])
def test_every_metric_equals_its_plain_formula(data, named):
    scores, truth, videos = data
    arguments = *operands(scores, truth), GROUPS, videos if named else None
    found = evaluate_all(*arguments)
    np.testing.assert_allclose(found, reference.evaluate_all(*arguments), atol=1e-12)
    np.testing.assert_array_equal(found[:, :4, :4], evaluate(*arguments[:3]))
    assert np.isnan(found[..., EVERY_METRIC.index("video_map")]).all() == (not named)


def test_video_map_takes_videos_first_and_skips_those_without_the_class():
    scores = [[[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.1, 0.9], [0.2, 0.8]]]
    truth, videos = [[0, 0], [1, 0], [1, 0], [0, 1], [1, 0]], np.array([0, 0, 0, 1, 1])
    found = evaluate_all(*operands(scores, truth), ("seen", "s2"), videos)[0, EVERY_GROUP.index("all")]
    assert found[-2:] == pytest.approx(
        [((1 / 2 + 2 / 3 + 3 / 4) / 3 + 1) / 2, (((1 / 2 + 2 / 3) / 2 + 1) / 2 + 1) / 2]
    )


def test_the_chance_level_of_map_is_the_mean_over_every_order():
    truth, videos = np.array([[1], [0], [0], [1], [0], [1]], bool), np.array([0, 0, 0, 0, 1, 1])
    every = np.array(list(itertools.permutations(range(6))))[..., None]
    expected = evaluate_all(*operands(every, truth), ("seen",), videos).mean(0)
    np.testing.assert_allclose(
        every_chance(GroundTruth(truth, ("seen",), videos)).level[0, -2:], expected[0, -2:]
    )


@pytest.mark.parametrize(("count", "in_turn"), [(7, True), (3, True), (3, False)])
def test_leaving_a_block_out_equals_scoring_the_rest(data, count, in_turn):
    scores, truth, videos = data
    table = average_precision(*operands(scores, truth), torch.from_numpy(videos))[0].numpy()
    blocks = videos % count if in_turn else np.minimum(videos, count - 1)
    found, _ = without_each_block(
        scores[0], rank(scores[0]), GroundTruth(truth, GROUPS, videos), blocks, table
    )
    for block in range(count):
        rest = blocks != block
        numbers = np.unique(videos[rest], return_inverse=True)[1]
        want = reference.evaluate_all(*operands(scores[:1, rest], truth[rest]), GROUPS, numbers)[0]
        np.testing.assert_allclose(found[block], want, atol=1e-12)


def test_a_threshold_has_the_best_f1_or_for_an_absent_class_its_share_of_false_alarms(data):
    scores, truth = data[0][0], data[1]
    own = choose_thresholds(scores, truth)
    best = max(f1_score(truth[:, 0], scores[:, 0] >= level) for level in scores[:, 0])
    assert f1_score(truth[:, 0], scores[:, 0] >= own[0]) == best
    absent = np.arange(100.0)[:, None] * [1, 2]
    assert (absent >= choose_thresholds(absent, np.zeros((100, 2), bool))).sum(0).tolist() == [15, 15]
    assert best_threshold(np.array([0.1, 0.5, 0.7]), np.array([False, True, True])) == pytest.approx(0.3)


@pytest.mark.parametrize("name", ["f{}.png", "f{:03}.png"])
def test_time_follows_the_names_or_the_table_whichever_keeps_labels_together(name):
    def order(numbers, shown):
        paths, labels = list(map(name.format, numbers)), np.array(shown, bool)[:, None]
        frames = Frames(Path(), Path(), paths, [None] * 6, labels, np.full(6, "test"), list("baaaaa"), [])
        return time_order(frames, video_numbers(frames)).tolist()

    assert order([0, 10, 2, 11, 1, 9], [0, 1, 0, 1, 0, 1]) == [4, 2, 5, 1, 3, 0]
    assert order([0, 10, 2, 11, 1, 9], [0, 1, 1, 0, 0, 0]) == [1, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("kind", ["images", "images with a frame", "video"])
def test_a_table_that_is_sorted_by_label_keeps_its_order_in_time(kind):
    shown, is_video = np.arange(60) // (10 if kind == "images" else 1) % 2, kind == "video"
    listed = np.argsort(shown, kind="stable").tolist()
    paths, numbers = (["a.mp4"] * 60, listed) if is_video else ([f"{i}.png" for i in listed], [None] * 60)
    frames = Frames(Path(), Path(), paths, numbers, shown[listed, None] > 0, np.full(60, "test"), [], [])
    frames.origins = [] if kind == "images" else list(map(str, listed))
    assert np.take(listed, time_order(frames, None)).tolist() == list(range(60))


def test_time_follows_the_column_frame_of_images():
    labels, origins = np.array([[1], [0], [1], [0]], bool), ["100", "25", "75", "0"]
    frames = Frames(
        Path(), Path(), list("abcd"), [None] * 4, labels, np.full(4, "test"), [], [], origins=origins
    )
    assert time_order(frames, None).tolist() == [3, 1, 2, 0]
