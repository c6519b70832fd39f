"""A frozen model's way from files to its store, through CUDA."""

import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pictures import needs_dali
from PIL import Image
from simulated_cuda import Fault, simulated_cuda
from simulated_cuda.card import Stream
from simulated_cuda.graphs import Graph
from tiny_models import embed

from endoshot import InputError
from endoshot.engine.backbones import gpu_embedder
from endoshot.engine.backbones.embedder import Engine
from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.backbones.feature_store import open_features
from endoshot.engine.device.machine import computing
from endoshot.loaders.cache.row_file import RowFile
from endoshot.loaders.media import dali_decoder
from endoshot.loaders.media.pillow_decoder import decode_image
from endoshot.loaders.pretrained import keeping_models
from endoshot.loaders.pretrained.model import describe, load_network
from endoshot.loaders.source import Source

GPU, BATCH, FRAMES = torch.device("cuda", 0), 16, 40
simulated = pytest.mark.simulated_cuda


@pytest.fixture
def frozen(tiny, models, monkeypatch):
    """Computes the features of 40 frames and of two of them flipped, with the model that `use` has chosen."""

    def use(kind):
        own.model = describe(str(getattr(models, str(kind), kind)), None)
        frames = np.stack([decode_image(path, own.model.size) for path in own.paths])
        own.want = embed(own.model, np.concatenate([frames, frames[[3, 20], :, ::-1]]))
        return load_network(own.model)

    def compute(precision="fp32", backend="auto", decoder="pillow", rows=slice(None)):
        sources = list(map(Source, own.paths))[rows]
        wanted = np.repeat([[True], [False]], len(sources), 1)
        wanted[1] = [source.path in (own.paths[3], own.paths[20]) for source in sources]
        with computing(1):
            store = open_features(
                sources, wanted, Extractor(own.model, Engine(GPU, precision, backend), decoder)
            )
        return store.features[np.flatnonzero(wanted)]

    def check(features, allowed=1e-4):
        errors = np.linalg.norm(features - own.want, axis=1) / np.linalg.norm(own.want, axis=1)
        assert errors.max() < allowed

    monkeypatch.setattr(gpu_embedder, "BATCH", BATCH)
    paths = sorted((tiny.folder / "images").iterdir())[:FRAMES]
    own = SimpleNamespace(paths=paths, use=use, compute=compute, check=check)
    with keeping_models():  # so that a test can alter the network
        yield own


def warnings_in(heard):
    return [line for line in heard if not re.match(r"Loading|Comput|Running \S+ through", line)]


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 1e-4), ("bf16", 5e-2)])
@pytest.mark.parametrize("kind", ["siglip", "timm_vit", "resnet18"])
def test_the_graph_gives_the_plain_models_features_in_any_batch(
    cuda, frozen, heard, kind, precision, allowed
):
    network = frozen.use(kind)
    with cuda():
        features, few = frozen.compute(precision), frozen.compute(precision, rows=slice(39, 24, -7))
        assert not any(parameter.is_cuda for parameter in network.parameters())
    frozen.check(features, allowed)
    assert np.array_equal(few, features[39:24:-7])
    assert warnings_in(heard) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["open_clip", "naflex", "own"])
def test_other_kinds_of_model_give_the_features_that_they_give_on_a_cpu(cuda, frozen, models, tmp_path, kind):
    if kind != "own":
        getattr(models, kind)(tmp_path / "model")
    frozen.use("tiny_models:OwnTower" if kind == "own" else tmp_path / "model")
    with cuda():
        features = frozen.compute()
    frozen.check(features)


@simulated
def test_a_batch_is_one_replay_and_the_reference_has_no_graph_and_its_own_store(frozen):
    calls = []
    frozen.use("vit").register_forward_hook(lambda *_: calls.append(1))
    with simulated_cuda() as card:
        frozen.check(frozen.compute())
        assert (len(calls), card.replays) == (3, 1 + 3)  # warm-up, search for waits, capture; comparison
        frozen.check(frozen.compute(backend="fused"))
        frozen.check(frozen.compute(backend="reference"))
        assert (len(calls), card.replays) == (3 + 1 + 3, 1 + 3)


@simulated
def test_the_next_batch_runs_while_the_last_is_written(frozen, monkeypatch):
    frozen.use("vit")
    all_have_run, waits, replay, write = threading.Event(), [], Graph.replay, RowFile.write

    def counted(graph):
        replay(graph)
        if graph.card.replays == 1 + 3:
            all_have_run.set()

    def held_up(*arguments):
        waits.append(all_have_run.wait(20))
        write(*arguments)

    monkeypatch.setattr(Graph, "replay", counted)
    monkeypatch.setattr(RowFile, "write", held_up)
    with simulated_cuda():
        frozen.check(frozen.compute())
    assert waits == [True] * 3


@simulated
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_batch_that_does_not_fit_is_halved(frozen, heard, backend):
    def allocate(network, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    frozen.use("vit").register_forward_pre_hook(allocate)
    with simulated_cuda():
        room = 0
        with pytest.raises(InputError, match="does not fit into the GPU's free memory"):
            frozen.compute(backend=backend)
        room = 5
        frozen.check(frozen.compute(backend=backend))
    assert warnings_in(heard) == ["Taking 4 frames at a time, as 8 do not fit into the GPU"]


def test_a_model_that_waits_for_the_device_runs_without_the_graph(cuda, frozen, heard):
    frozen.use("vit").register_forward_hook(lambda network, inputs, output: output + 0 * float(output.sum()))
    with cuda():
        frozen.check(frozen.compute())
    assert warnings_in(heard) == [
        f"Running {frozen.model.name} without a CUDA graph: it waits for the device"
    ]


@simulated
@pytest.mark.parametrize("cause", ["differ from the plain model's", "operation not permitted"])
def test_a_graph_that_is_wrong_or_cannot_be_captured_is_not_used(frozen, heard, cause):
    def when_captured(network, inputs, output):
        if card.host.capture and cause == "operation not permitted":
            raise RuntimeError(f"CUDA error: {cause} when stream is capturing\nand more")
        return output.roll(1, 0) if card.host.capture else output

    frozen.use("vit").register_forward_hook(when_captured)
    with simulated_cuda() as card:
        frozen.check(frozen.compute())
    [warning] = warnings_in(heard)
    assert "without a CUDA graph" in warning and cause in warning and card.replays <= 1


@pytest.fixture
def dali_on(monkeypatch):
    """DALI's CPU operators behind the simulated device: one output buffer, written on a stream of DALI's own."""
    define = dali_decoder.define_pipeline

    class OnDevice:
        def __init__(self, card, size, gpu, crop):
            self.card, self.pipeline, self.stream = card, define(size, None, crop), card.new_stream()
            self.build, self.buffer = self.pipeline.build, None

        def run(self, **inputs):
            frames = torch.from_numpy(np.array(self.pipeline.run(**inputs)[0].as_array()))
            with self.card.on(self.stream):
                if self.buffer is None:
                    self.buffer = torch.empty(
                        (dali_decoder.BATCH, *frames.shape[1:]), dtype=torch.uint8, device=GPU
                    )
                self.buffer[: len(frames)].copy_(frames)  # which waits, as `run` does
            return [SimpleNamespace(as_tensor=lambda: self.buffer[: len(frames)])]

    def install(card):
        monkeypatch.setattr(dali_decoder, "define_pipeline", lambda *arguments: OnDevice(card, *arguments))
        monkeypatch.setattr("nvidia.dali.backend.ReleaseUnusedMemory", lambda: None)

    return install


@simulated
@needs_dali
def test_dalis_frames_stay_on_the_device_and_mix_with_pillows(frozen, dali_on, monkeypatch):
    Image.open(frozen.paths[38]).save(frozen.paths[38], "PPM")  # which is left to Pillow
    frozen.use("vit")
    stage, staged = gpu_embedder.GpuEmbedder._stage, []

    def counted(frames):
        staged.extend(frame for frame in frames if not torch.is_tensor(frame) or not frame.is_cuda)
        return stage(frames)

    monkeypatch.setattr(gpu_embedder.GpuEmbedder, "_stage", staticmethod(counted))
    on_cpu = Extractor(frozen.model, Engine(torch.device("cpu"), "fp32", "reference"), "dali")
    wanted = np.array([[True] * FRAMES, [row in (3, 20) for row in range(FRAMES)]])
    frozen.want = open_features(list(map(Source, frozen.paths)), wanted, on_cpu).features[wanted.ravel()]
    with simulated_cuda() as card:
        dali_on(card)
        frozen.check(frozen.compute(decoder="dali"))
    assert len(staged) == 1


@simulated
@needs_dali
def test_without_the_wait_dali_would_overwrite_frames_that_are_being_copied(frozen, dali_on, monkeypatch):
    frozen.use("vit")
    wait = Stream.synchronize
    monkeypatch.setattr(Stream, "synchronize", lambda own: own is own.card.default_stream or wait(own))
    with pytest.raises(Fault, match="no order between them"), simulated_cuda() as card:
        dali_on(card)
        frozen.compute(decoder="dali")


@pytest.mark.gpu
@needs_dali
def test_dali_feeds_the_graph_on_a_card(frozen):
    frozen.use("vit")
    frozen.check(frozen.compute(decoder="dali"), 5e-2)
