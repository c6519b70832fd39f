"""What the benchmarks do only on a GPU. Each candidate checks itself against the reference before it is offered."""

import pytest
from simulated_cuda import simulated_cuda

from endoshot.bench import heads, kernels
from endoshot.bench.cases import heads_peers, train_lanes
from endoshot.bench.cases.train_task import expect
from endoshot.bench.setup import Setup

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.usefixtures("short_checks")]
QUICK = Setup(quick=True, device="cuda", precision="bf16")


def replays(card, prepared):
    """For each measurement, its work and the graphs that one repetition replays."""
    found = []
    for offered in prepared:
        for measurement in offered:
            card.synchronize()
            before = card.replays
            measurement.repeat()
            card.synchronize()
            found.append((measurement.work, card.replays - before))
    return found


@pytest.mark.parametrize("candidate", ["endoshot", "eager"])
@pytest.mark.parametrize("name", [*kernels.SMALL, "max_pool_backward"])
def test_a_kernel_and_its_peer_are_timed_in_a_graph(name, candidate):
    with simulated_cuda() as card:
        prepared = kernels._prepare(candidate, QUICK, name, name, kernels.sizes(name, QUICK)[0])
        assert replays(card, prepared) == [(kernels.CALLS_PER_GRAPH, 1)]


def test_each_step_of_each_lane_is_one_replay(tmp_path):
    with simulated_cuda() as card:
        expected = expect(QUICK)
        one = replays(card, train_lanes.one_lane("fused", QUICK, expected, tmp_path))
        assert one == [(16, 4), (4, 1), (16, 4 + 1), (1, 0)]  # steps, evaluation, an epoch, a checkpoint
        assert replays(card, train_lanes.sweep(QUICK, expected, [1, 2], 1)) == [(16, 4), (32, 8)]


def test_the_heads_of_all_replicates_share_each_replay():
    with simulated_cuda() as card:
        task = heads_peers.HeadTask("adapter", width=32, batch=4, steps=3)
        assert replays(card, heads._fused(QUICK, task, 2)) == [(2 * 3, 3)]
