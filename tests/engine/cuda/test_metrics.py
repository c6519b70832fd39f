"""The metrics of scores that lie on a GPU."""

import numpy as np
import torch

from endoshot.engine.metrics import GroundTruth, Pooling, evaluate, evaluate_all, reference

GROUPS = "seen", "seen", "s1", "s1", "s2", "s2"


def test_they_equal_the_references_also_by_video_and_by_fold(cuda):
    random, videos = np.random.default_rng(0), np.arange(60) // 10
    truth = torch.from_numpy(random.random((60, 6)) < 0.3).byte()
    scores = torch.from_numpy(random.integers(0, 8, (2, 60, 6))).float()  # with ties
    in_folds = GroundTruth(truth.bool().numpy(), GROUPS, videos, Pooling(videos % 2))
    want = (
        reference.evaluate(scores, truth, GROUPS),
        reference.evaluate_all(scores, truth, GROUPS, videos),
        in_folds.evaluate(scores),
    )
    with cuda():
        operands = scores.to("cuda"), truth.to("cuda"), GROUPS
        got = evaluate(*operands), evaluate_all(*operands, videos), in_folds.evaluate(operands[0])
    for found, right in zip(got, want, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-12)
