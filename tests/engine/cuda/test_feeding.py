"""One thread feeds all lanes of a GPU. Whatever holds it up leaves the device idle."""

import threading

import pytest
import torch
from simulated_cuda import simulated_cuda

import endoshot
from endoshot import Options
from endoshot.engine.device.machine import Compute
from endoshot.engine.inference.scoring.ensemble import Ensemble
from endoshot.engine.lanes import lane
from endoshot.engine.lanes.streams import STEPS_AHEAD, CudaStream, Yield, interleave, result_of
from endoshot.engine.train import loop, pool, writer

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.usefixtures("short_checks")]
COMPUTE = Compute(torch.device("cuda", 0), "fused", "fp32", 1)


def during(monkeypatch, owner, name, count):
    """By how much `count()` grows in each call of that function."""
    original, grown = getattr(owner, name), []

    def counted(*arguments):
        before = count()
        result = original(*arguments)
        grown.append(count() - before)
        return result

    monkeypatch.setattr(owner, name, counted)
    return grown


def test_lanes_take_turns_stay_a_few_steps_ahead_and_drain_on_request():
    order, ahead = [], []

    def work(name):
        own, total = card.host.stream, torch.zeros(1, device="cuda")
        for _ in range(12):
            total += 1
            order.append(name)
            ahead.append(own.clock[own] - card.finished.get(own, 1))
            yield Yield.QUEUED
            assert card.host.stream is own
        yield Yield.DRAIN
        order.append(card.finished.covers(own.clock))

    with simulated_cuda() as card:
        interleave([(CudaStream(COMPUTE), work(name)) for name in "ab"])
    assert order == [*"ab" * 12, True, True]
    assert 1 < max(ahead) <= 2 * STEPS_AHEAD + 1


def test_a_lane_that_waits_for_the_host_lets_the_others_go_on():
    other_has_ended, order = threading.Event(), []

    def slow(stream):
        order.append((yield from result_of(stream.aside(lambda: other_has_ended.wait(60)))))

    def quick(stream):
        yield from [Yield.QUEUED] * 10
        order.append("quick")
        other_has_ended.set()

    with simulated_cuda():
        streams = CudaStream(COMPUTE), CudaStream(COMPUTE)
        interleave([(stream, work(stream)) for stream, work in zip(streams, (slow, quick), strict=True)])
    assert order == ["quick", True]


@pytest.mark.parametrize("kind", ["densenet", "heads"])
def test_no_epoch_or_replicate_holds_up_the_feeding_thread(tiny, heads, tmp_path, monkeypatch, kind):
    def on_feeder(original):
        def noted(*arguments, **named):
            threads.setdefault(original.__name__, set()).add(threading.current_thread())
            return original(*arguments, **named)

        return noted

    def feed(*arguments):
        with monkeypatch.context() as patch:
            for module, name in ((lane, "draw_weights"), (loop, "training_plan"), (writer, "write_scores")):
                patch.setattr(module, name, on_feeder(getattr(module, name)))
            interleave(*arguments)

    threads = {}
    monkeypatch.setattr(pool, "interleave", feed)
    train = heads if kind == "heads" else tiny.train
    with simulated_cuda() as card:
        waits = during(monkeypatch, pool, "interleave", lambda: len(card.waits))
        train(tmp_path / "run", device="cuda", stride=2, replicates=4, concurrency=2, checkpoint_every=0)
    assert waits == [2]  # for each lane to end
    assert len(threads) == 3 and threading.current_thread() not in set().union(*threads.values())


def test_a_stack_launches_no_more_for_more_replicates(heads, tmp_path, monkeypatch):
    with simulated_cuda() as card:
        work = during(monkeypatch, pool, "interleave", lambda: len(card.launches) + card.replays)
        for count in (2, 6):
            heads(tmp_path / str(count), device="cuda", replicates=count, concurrency=count)
    assert work[0] == work[1] > 0


def test_checkpoints_wait_for_a_slow_disk_within_the_backlog(heads, tmp_path, monkeypatch):
    """With room for one holder, no second lane may download its state before the first one's is written."""
    monkeypatch.setattr(writer, "BACKLOG_BYTES", 1)
    unwritten, most = [], []
    hand_over, write = writer.ReplicateWriter.checkpoint, writer.write_checkpoint

    def checkpoint(*arguments):
        unwritten.append(1)
        most.append(len(unwritten))
        return hand_over(*arguments)

    def slowly(*arguments):
        threading.Event().wait(0.05)
        write(*arguments)
        unwritten.pop()

    monkeypatch.setattr(writer.ReplicateWriter, "checkpoint", checkpoint)
    monkeypatch.setattr(writer, "write_checkpoint", slowly)
    with simulated_cuda():
        run = heads(tmp_path / "run", device="cuda", replicates=3, concurrency=3, checkpoint_every=0)
    assert most == [1] * 6 and run.finished("phrases-zscore") == [0, 1, 2]


def test_predict_uploads_a_frame_once_for_all_replicates(tiny, tmp_path, monkeypatch):
    run = tiny.train(tmp_path / "run", epochs=1, stride=2, replicates=3)
    frames = sorted((tiny.folder / "images").glob("test*"))
    with simulated_cuda() as card:
        uploads = during(monkeypatch, Ensemble, "score", lambda: card.uploaded)
        endoshot.predict(run.folder, frames, options=Options(device="cuda", decoder="pillow"))
    assert 1 <= sum(uploads) / (len(frames) * 32 * 32 * 3) < 1.2  # the rest is each replicate's plan
