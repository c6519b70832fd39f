"""The C++ steps against autograd in float64, and torch's formula for Adam."""

import pytest
import torch

from endoshot import _native
from endoshot.engine.model.criteria import CRITERIA
from endoshot.engine.model.heads import ADAPTER_MEAN, HEADS, Widths
from endoshot.kernels.adam import adam_step_reference, one_cycle_schedule
from endoshot.kernels.compare import relative_error, tensor_errors
from endoshot.kernels.heads import MAIN_LOSSES, Objective, head_steps
from endoshot.kernels.layout import Layout


class Case:
    def __init__(self, head, loss="ranking", split=False, batch=5, features=70, width=19, steps=3):
        random = torch.Generator().manual_seed(0)
        self.adapter_mean = 0.1 * torch.randn(features, generator=random) if head == "adapter" else None
        width = features if head == "adapter" else width
        self.layout = Layout(HEADS[head].shapes(Widths(features, width))[0])
        self.state = [self.layout.zeros() for _ in range(3)]
        for view in self.layout.views(self.state[0]).values():
            view.normal_(0, 0.1, generator=random)
        self.inputs = torch.randn(steps, batch, features, generator=random)
        self.truth = (torch.rand(steps, batch, 4, generator=random) < 0.4).to(torch.uint8)
        self.truth[0, 0], self.truth[-1, -1] = 0, 1
        self.texts = torch.randn(6, width, generator=random)
        self.schedule = one_cycle_schedule(10, 1e-3, 1e-2)[2 : 2 + steps]
        self.objective = Objective(loss, 0.3, [0.7, 0.2, 0.4], split)

    def run(self, instructions=None, **changes):
        given = {name: value for name, value in vars(self).items() if name != "state"}
        state = tuple(flat.clone() for flat in self.state)
        return head_steps(**given | {"state": state} | changes, instructions=instructions), state

    def reference(self):
        (parameters, first, second), found = (flat.double() for flat in self.state), []
        loss, margin, weights, split = self.objective
        head, main = (
            HEADS["mlp" if self.adapter_mean is None else "adapter"],
            CRITERIA[loss].function(reference=True),
        )
        more = {"margin": torch.tensor(margin), "split": torch.tensor(split), "main": main}
        for step, (x, truth) in enumerate(zip(self.inputs.double(), self.truth, strict=True)):
            leaf = parameters.clone().requires_grad_()
            tensors = self.layout.views(leaf) | {ADAPTER_MEAN: self.adapter_mean}
            found.append(head.losses(tensors, x, self.texts.double(), truth, **more))
            [gradients] = torch.autograd.grad(found[-1], leaf, torch.tensor(weights).double())
            adam_step_reference(
                parameters, gradients, first, second, self.schedule.double(), torch.tensor([step])
            )
        return torch.stack(found), (parameters, first, second)

    def assert_agrees(self, instructions=None):
        (losses, state), (wanted_losses, wanted) = self.run(instructions), self.reference()
        assert max(map(relative_error, losses.T, wanted_losses.T)) < 1e-5
        for got, want, start, bound in zip(state, wanted, self.state, (2e-3, 1e-4, 1e-4), strict=True):
            errors = tensor_errors(self.layout.views(got - start), self.layout.views(want - start))
            assert max(errors.values()) < bound, errors


@pytest.mark.parametrize("instructions", _native.instruction_sets())
@pytest.mark.parametrize("loss", MAIN_LOSSES)
@pytest.mark.parametrize(("head", "split"), [("mlp", False), ("mlp", True), ("adapter", False)])
def test_losses_weights_and_moments_agree_with_autograd(head, split, loss, instructions):
    Case(head, loss, split).assert_agrees(instructions)


@pytest.mark.parametrize("instructions", _native.instruction_sets())
@pytest.mark.parametrize(("batch", "features"), [(1, 3), (16, 128), (19, 65)])
def test_any_batch_and_width(batch, features, instructions):
    Case("adapter", batch=batch, features=features).assert_agrees(instructions)


def test_steps_give_the_same_bits_however_they_are_divided_among_calls():
    case = Case("mlp")
    _, whole = case.run()
    for step in range(3):
        one = {name: getattr(case, name)[step : step + 1] for name in ("inputs", "truth", "schedule")}
        case.state = case.run(**one)[1]
    assert all(map(torch.equal, case.state, whole))


@pytest.mark.parametrize("loss", MAIN_LOSSES)
def test_a_nan_reaches_the_loss(loss):
    case = Case("mlp", loss)
    case.inputs[0, 1, 2] = torch.nan
    assert case.run()[0][0, :2].isnan().all()


@pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="only x86 flushes them")
def test_denormals_are_flushed_during_the_steps_and_only_then():
    case = Case("adapter")
    case.objective = case.objective._replace(weights=[0, 0, 0])
    case.schedule[:, 3] = 0
    case.state[1].fill_(1e-40)
    assert not case.layout.views(case.run()[1][1])["visual.0.weight"].any()
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_operands_that_do_not_fit_are_refused():
    case = Case("mlp")
    for changes in (
        {"inputs": case.inputs[:, :, 1:].contiguous()},
        {"truth": case.truth[1:]},
        {"texts": case.texts[:3]},
        {"state": tuple(flat[:-64] for flat in case.state)},
        {"adapter_mean": torch.zeros(70)},
        {"instructions": "sse9"},
    ):
        with pytest.raises(ValueError):
            case.run(**changes)
    with pytest.raises(IndexError):
        case.run(schedule=case.schedule[1:])
