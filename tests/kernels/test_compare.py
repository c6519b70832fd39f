import math

import pytest
import torch

from endoshot.engine.verify.kernels import Check
from endoshot.kernels.compare import relative_error, tensor_errors


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_is_infinitely_wrong(bad):
    sound, spoilt = torch.ones(3), torch.tensor([1, bad, 1])
    for pair in ((spoilt, sound), (sound, spoilt), (spoilt, spoilt)):
        assert relative_error(*pair) == math.inf


def test_zeros_and_integers_have_an_error_too():
    assert relative_error(torch.zeros(2), torch.zeros(2)) == 0
    assert relative_error(torch.tensor([3.0, 4.0]), torch.zeros(2)) == 5
    assert relative_error(*torch.tensor([[3], [4]], dtype=torch.uint8)) == 0.25


def test_a_small_tensor_does_not_hide_behind_a_large_one():
    want = {"large": torch.full((1000,), 1e3), "small": torch.full((2,), 1e-6)}
    assert tensor_errors({"large": want["large"] + 1, "small": torch.zeros(2)}, want)["small"] == 1


@pytest.mark.parametrize(
    ("error", "bound"), [(math.inf, math.inf), (0, math.inf), (math.nan, 1), (0, math.nan), (-math.inf, 1)]
)
def test_a_check_never_passes_on_what_is_not_finite(error, bound):
    assert not Check("", error, bound, "").passed
