"""From image files to saved features as people write it: in transformers, ONNX Runtime and OpenVINO."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from endoshot.bench.cases.pictures import plainly_decoded
from endoshot.bench.setup import COMPILED_PEER
from endoshot.engine.device.machine import Compute
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import load_network

BATCHES = (1, 4, 16)
Runner = Callable[[Iterable[np.ndarray]], list[np.ndarray]]
"""The features of each batch of normalised `[N, 3, size, size]` images."""


def read_image(model: Pretrained, path: Path) -> np.ndarray:
    pixels = plainly_decoded(path, model.size)
    return ((pixels / 255 - model.mean) / model.deviation).astype(np.float32).transpose(2, 0, 1)


def _transformers(name: str, model: Pretrained, compute: Compute, batch: int, folder: Path) -> Runner:
    network: Callable[[torch.Tensor], torch.Tensor] = load_network(model).to(compute.device, compute.dtype)
    if name == COMPILED_PEER:
        from torch._inductor import config

        config.freezing = True  # weights become constants, which it packs once
        network = torch.compile(network, dynamic=False)

    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(images).to(compute.device, compute.dtype)).float().cpu().numpy()

    return lambda batches: list(map(embed, batches))


def _exported(model: Pretrained, folder: Path) -> Path:
    if not (path := folder / "model.onnx").exists():
        images, axes = (torch.zeros(2, 3, model.size, model.size),), {"images": {0: "batch"}}
        network = load_network(model)
        torch.onnx.export(network, images, path, input_names=["images"], dynamic_axes=axes, dynamo=False)
    return path


def _onnxruntime(model: Pretrained, compute: Compute, batch: int, folder: Path) -> Runner:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    path = exported = _exported(model, folder)
    if compute.precision == "int8" and not (path := folder / "int8.onnx").exists():
        # Without VNNI, sums of products of the full range saturate.
        quantize_dynamic(exported, path, ["MatMul"], per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = compute.threads
    options.add_free_dimension_override_by_name("batch", batch)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes from the next turn
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda batches: [session.run(None, {"images": images})[0] for images in batches]


def _openvino(model: Pretrained, compute: Compute, batch: int, folder: Path) -> Runner:
    import openvino

    core = openvino.Core()
    network = core.read_model(_exported(model, folder))
    network.reshape([batch, 3, model.size, model.size])
    hints = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_NUM_THREADS": compute.threads}
    hints["INFERENCE_PRECISION_HINT"] = compute.precision.replace("fp", "f")
    queue = openvino.AsyncInferQueue(core.compile_model(network, "CPU", hints))
    queue.set_callback(lambda request, found: found.append(request.get_output_tensor().data.copy()))

    def run(batches: Iterable[np.ndarray]) -> list[np.ndarray]:
        found: list[list[np.ndarray]] = []
        for images in batches:
            found.append([])
            queue.start_async([images], found[-1])
        queue.wait_all()
        return [features for [features] in found]

    return run


RUNNERS: dict[str, Callable[[Pretrained, Compute, int, Path], Runner]] = {
    "eager": partial(_transformers, "eager"),
    COMPILED_PEER: partial(_transformers, COMPILED_PEER),
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def at_best_batch(
    name: str, model: Pretrained, compute: Compute, folder: Path, paths: list[Path]
) -> tuple[int, Callable[[], np.ndarray]]:
    """The fastest of BATCHES on the first of `paths`, and a call that saves and returns the features of all."""

    def save(run: Runner, batch: int, files: list[Path]) -> np.ndarray:
        with ThreadPoolExecutor(compute.threads) as pool:  # decodes while the model runs
            images = pool.map(partial(read_image, model), files)
            features = np.concatenate(run(np.stack([*islice(images, batch)]) for _ in files[::batch]))
        np.save(folder / "features.npy", features)
        return features

    def tried(batch: int) -> tuple[float, int, Callable[[], np.ndarray]]:
        saving = partial(save, RUNNERS[name](model, compute, batch, folder), batch)
        saving(paths[:batch])
        started = time.perf_counter()
        saving(paths[: max(BATCHES) * max(1, compute.threads // 2)])
        return time.perf_counter() - started, batch, partial(saving, paths)

    return min(map(tried, BATCHES))[1:]
