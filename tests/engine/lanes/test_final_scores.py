"""A step after scoring reaches all scores that a user gets, from one place."""

import numpy as np
import pytest
from tiny import contents, read_matrix

import endoshot
from endoshot.engine.lanes.lane import Lane

pytestmark = pytest.mark.usefixtures("no_report")


def add_a_step(monkeypatch):
    plain = Lane.final_scores

    def shifted(lane, frames):
        return (yield from plain(lane, frames)) + 2

    monkeypatch.setattr(Lane, "final_scores", shifted)


@pytest.fixture
def features(tiny):
    return tiny.random_features(24)


def test_stored_and_pooled_scores_are_the_final_ones(tiny, features, tmp_path, monkeypatch):
    tiny.edit(lambda rows: [row.update(video=f"video{i % 9}") for i, row in enumerate(rows)])
    changes = {"backbone": features, "replicates": 1, "epochs": 1, "folds": 3}
    tiny.train(tmp_path / "plain", **changes)
    add_a_step(monkeypatch)
    tiny.train(tmp_path / "shifted", **changes)
    files = list(contents(tmp_path / "plain", "*scores.csv"))
    assert len(files) == 3 * 2 + 1  # each fold's validation and test scores, and the pool
    for file in files:
        plain, shifted = (read_matrix(tmp_path / run / file) for run in ("plain", "shifted"))
        np.testing.assert_allclose(shifted, plain + 2, atol=1e-6)


@pytest.mark.parametrize("frozen", [False, True])
def test_predict_gives_the_final_scores(tiny, features, tmp_path, monkeypatch, frozen):
    run = tiny.train(tmp_path / "run", epochs=1, **{"backbone": features} if frozen else {})
    given = features if frozen else tiny.folder / "images" / "test00.png"
    plain = endoshot.predict(run.folder, given).mean
    add_a_step(monkeypatch)
    np.testing.assert_allclose(endoshot.predict(run.folder, given).mean, plain + 2, atol=1e-6)
