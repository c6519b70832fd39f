"""The CUDA scheduler's order of calls, against stand-ins for torch.cuda that only record them."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes.streams import STEPS_AHEAD, CudaStream, Turn, interleave

COMPUTE = Compute(torch.device("cuda", 0), "fused", "bf16", 1)


@pytest.fixture
def device(monkeypatch):
    """A device on which an event completes only after it has been asked about several times."""
    state = SimpleNamespace(current="default", captures=[])

    class Stream:
        def __init__(self, device):
            self.waited_for, self.unfinished = [], 0

        def wait_stream(self, other):
            self.waited_for.append(other)

        def record_event(self):
            self.unfinished += 1
            answers = iter([False] * 4)

            def query():
                done = next(answers, True)
                self.unfinished -= done
                return done

            return SimpleNamespace(query=query)

        def synchronize(self):
            self.unfinished = 0

    @contextmanager
    def on(stream):
        before, state.current = state.current, stream
        yield
        state.current = before

    @contextmanager
    def capture(graph, **options):
        state.captures.append(options)
        yield

    stand_ins = {"Stream": Stream, "stream": on, "graph": capture, "graph_pool_handle": object}
    stand_ins |= {
        "current_stream": lambda device: state.current,
        "CUDAGraph": lambda: SimpleNamespace(replay=id),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return state


def test_each_lane_warms_up_then_captures_on_its_own_stream_and_pool(device):
    calls = []
    for stream in (CudaStream(COMPUTE), CudaStream(COMPUTE)):
        with stream.current():
            stream.capture(lambda: calls.append(len(device.captures)), lambda: None)
            assert device.captures[-1]["stream"] is device.current
            assert device.current.waited_for == ["default"]
    assert calls == [0, 0, 1, 1, 1, 2]
    first, second = device.captures
    assert first["stream"] is not second["stream"]
    assert first["pool"] is not second["pool"]
    assert first["capture_error_mode"] == "thread_local"


def test_lanes_take_turns_stay_a_few_steps_ahead_and_drain_on_request(device):
    order, ahead = [], []

    def work(name):
        own = device.current
        for _ in range(6):
            order.append(name)
            ahead.append(own.unfinished + 1)
            yield Turn.QUEUED
            assert device.current is own
        yield Turn.DRAIN
        order.append(own.unfinished)

    interleave([(CudaStream(COMPUTE), work(name)) for name in "ab"])
    assert order == [*"ab" * 6, 0, 0]
    assert max(ahead) == STEPS_AHEAD
