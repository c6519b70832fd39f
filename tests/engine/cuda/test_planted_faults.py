"""Each kind of fault that the simulated device knows, planted in the engine and caught."""

import gc

import pytest
import torch
from simulated_cuda import Fault, simulated_cuda

from endoshot.engine.device.machine import Compute
from endoshot.engine.lanes import stack, streams
from endoshot.engine.train import loop
from endoshot.engine.train.writer import ReplicateWriter

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.usefixtures("short_checks")]


def leave_a_mask_on_the_host(patch):
    patch.setattr(stack, "on_device", lambda source, like: torch.as_tensor(source))


def read_a_number_in_the_step(patch):
    original = stack.adam_step
    patch.setattr(stack, "adam_step", lambda *arguments: (original(*arguments), arguments[0].sum().item()))
    patch.setattr(streams, "waits_for_device", lambda step: False)


def start_before_the_store_is_there(patch):
    def after_late_labels(self, shape, compute, data, *more):
        data.labels.mul_(1)
        original(self, shape, compute, data, *more)

    original = stack.Stack.__init__
    patch.setattr(stack.Stack, "__init__", after_late_labels)


def give_each_row_its_own_stream(patch):
    compute = Compute(torch.device("cuda", 0), "fused", "fp32", 1)
    patch.setattr(streams.CudaStream, "beside", lambda stream: streams.CudaStream(compute))


def never_drain(patch):
    patch.setattr(loop, "Yield", type("Yield", (), {"DRAIN": streams.Yield.QUEUED}))


def hand_the_writer_an_unfinished_download(patch):
    def finish(archive, job, epoch, weights, scores, *more):
        original(archive, job, epoch, weights, scores.to("cuda").to("cpu", non_blocking=True), *more)

    original = ReplicateWriter.finish
    patch.setattr(ReplicateWriter, "finish", finish)


def replace_a_captured_buffer(patch):
    def init(self, shape, compute, data, count, stream):
        original(self, shape, compute, data, count, stream)
        with stream.current():
            self._cursor = self._cursor.clone()

    original = stack.Stack.__init__
    patch.setattr(stack.Stack, "__init__", init)


def collect_during_a_capture(patch):
    patch.setattr(gc, "disable", lambda: None)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (leave_a_mask_on_the_host, "on the wrong device"),
        (read_a_number_in_the_step, "waits for the device inside a capture"),
        (start_before_the_store_is_there, "no order between them"),
        (give_each_row_its_own_stream, "no order between them"),
        (never_drain, "download that may not have arrived, at train/loop.py"),
        (hand_the_writer_an_unfinished_download, "download that may not have arrived, at train/writer.py"),
        (replace_a_captured_buffer, "graph uses memory that has been freed"),
        (collect_during_a_capture, "garbage collector"),
    ],
)
def test_a_planted_fault_is_caught(heads, tmp_path, monkeypatch, plant, cause):
    plant(monkeypatch)
    with pytest.raises(Fault, match=cause), simulated_cuda():
        heads(tmp_path / "run", device="cuda", backend="fused", epochs=1, concurrency=2)
