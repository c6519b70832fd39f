import pytest
import torch

from endoshot.kernels.adam import (
    adam_step,
    adam_step_native,
    adam_step_reference,
    adam_step_triton,
    one_cycle_schedule,
)

STEPS = {"reference": adam_step_reference, "native": adam_step_native, "triton": adam_step_triton}


def draw(size, device="cpu"):
    """Parameters, gradients and both moments."""
    buffers = torch.randn(4, size, generator=torch.Generator().manual_seed(0))
    buffers[3].square_()
    return [buffer.clone().to(device) for buffer in buffers]


def torch_optimiser(parameters, steps, peak, weight_decay):
    optimiser = torch.optim.Adam([parameters], weight_decay=weight_decay)
    return optimiser, torch.optim.lr_scheduler.OneCycleLR(optimiser, peak, total_steps=steps)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10, 11, 1950])
def test_the_schedule_is_one_cycle(steps):
    optimiser, scheduler = torch_optimiser(torch.zeros(1), steps, 1e-4, 1e-5)
    rows = []
    for t in range(1, steps + 1):
        group = optimiser.param_groups[0]
        beta1, beta2 = group["betas"]
        rows.append([group["lr"] / (1 - beta1**t), 1 - beta1, (1 - beta2**t) ** -0.5, group["weight_decay"]])
        optimiser.step()
        scheduler.step()
    torch.testing.assert_close(one_cycle_schedule(steps, 1e-4, 1e-5), torch.tensor(rows), rtol=2e-7, atol=0)


@pytest.mark.parametrize("steps", [1, 2, 3, 20])
@pytest.mark.parametrize("name", STEPS)
def test_follows_torch_adam_through_a_cycle(name, steps, triton_device):
    device = triton_device if name == "triton" else "cpu"
    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-10, 0, 50)  # down to where epsilon and the weight decay decide the update
    expected = torch.randn(50, generator=generator) * scales.roll(7)
    parameters, (first, second) = expected.clone().to(device), torch.zeros(2, 50, device=device)
    optimiser, scheduler = torch_optimiser(expected, steps, 0.01, 0.1)
    schedule, step = one_cycle_schedule(steps, 0.01, 0.1).to(device), torch.tensor([0], device=device)
    for _ in range(steps):
        expected.grad = torch.randn(50, generator=generator) * scales
        STEPS[name](parameters, expected.grad.to(device), first, second, schedule, step)
        step += 1
        optimiser.step()
        scheduler.step()
    state = optimiser.state[expected]
    torch.testing.assert_close(parameters.cpu(), expected, rtol=1e-5, atol=1e-5 * schedule[:, 0].max().item())
    torch.testing.assert_close(first.cpu(), state["exp_avg"], rtol=1e-4, atol=1e-8)
    torch.testing.assert_close(second.cpu(), state["exp_avg_sq"], rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("size", [1, 1023, 1024, 2051])
@pytest.mark.parametrize("name", ["native", "triton"])
def test_follows_the_reference_and_writes_nothing_else(name, size, triton_device):
    device = triton_device if name == "triton" else "cpu"
    actual, expected = draw(size + 2, device), draw(size + 2)
    schedule, step = one_cycle_schedule(10, 0.1, 0.01), torch.tensor([4], device=device)
    STEPS[name](*(buffer[1:-1] for buffer in actual), schedule.to(device), step)
    adam_step_reference(*(buffer[1:-1] for buffer in expected), schedule, torch.tensor([4]))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, check_device=False)
    assert step.item() == 4


@pytest.mark.parametrize("name", ["native", "triton"])
def test_each_replicate_follows_its_own_schedule_and_step(name, triton_device):
    device = triton_device if name == "triton" else "cpu"
    actual, expected = ([buffer.view(3, 1030) for buffer in draw(3 * 1030, on)] for on in (device, "cpu"))
    schedules = torch.stack([one_cycle_schedule(10, rate, rate / 10) for rate in (0.1, 0.02, 0.3)])
    steps = torch.tensor([[4], [0], [9]])
    STEPS[name](*actual, schedules.to(device), steps.to(device))
    for row in zip(*expected, schedules, steps, strict=True):
        adam_step_reference(*row)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, check_device=False)


def test_the_thread_count_changes_no_bit(monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(draw(10_007))
        adam_step(*results[-1], one_cycle_schedule(10, 0.1, 0.01), torch.tensor([4]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("step", [-1, 10])
def test_a_step_outside_the_schedule_is_not_silent(step, triton_device):
    schedule, step = one_cycle_schedule(10, 0.1, 0), torch.tensor([step])
    with pytest.raises(IndexError, match="schedule"):
        adam_step_native(*draw(5), schedule, step)
    buffers = draw(5, triton_device)
    adam_step_triton(*buffers, schedule.to(triton_device), step.to(triton_device))
    assert buffers[0].isnan().all()


@pytest.mark.parametrize("name", ["native", "triton"])
def test_refuses_buffers_it_cannot_update_in_place(name):
    parameters, *others = draw(6)
    rest = *others, one_cycle_schedule(10, 0.1, 0), torch.tensor([0])
    with pytest.raises(ValueError, match="four buffers"):
        STEPS[name](parameters[:5], *rest)
    for wrong in (parameters.double(), torch.zeros(12)[::2]):
        with pytest.raises(TypeError):
            STEPS[name](wrong, *rest)


def test_refuses_an_empty_schedule():
    with pytest.raises(ValueError, match="at least one step"):
        one_cycle_schedule(0, 0.1, 0)


@pytest.mark.gpu
def test_a_graph_walks_through_the_schedule():
    actual, expected = draw(100_003, "cuda"), draw(100_003, "cuda")
    schedule, step = one_cycle_schedule(10, 0.1, 0.01).cuda(), torch.tensor([0], device="cuda")
    adam_step(*draw(100_003, "cuda"), schedule, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        adam_step(*actual, schedule, step)
        step += 1
    for row in range(10):
        graph.replay()
        adam_step_reference(*expected, schedule, torch.tensor([row], device="cuda"))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_replicates_cannot_share_an_expanded_moment():
    parameters, shared = torch.ones(2, 5), torch.zeros(5).expand(2, 5)
    schedule, step = torch.ones(2, 3, 4), torch.zeros(2, 1, dtype=torch.int64)
    with pytest.raises(TypeError, match="expanded"):
        adam_step(parameters, torch.ones(2, 5), shared, torch.zeros(2, 5), schedule, step)
