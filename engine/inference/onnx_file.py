"""A whole model as one ONNX file: from uint8 frames to the scores that `predict` gives in fp32."""

import io
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

import endoshot
from endoshot.engine.inference.examples import WithExamples
from endoshot.engine.inference.model import Model
from endoshot.engine.inference.origins import require_frames
from endoshot.engine.model.heads import Widths
from endoshot.engine.model.weights import flat_layouts
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.log import log
from endoshot.loaders.common.outputs import output_file
from endoshot.loaders.media.resize import resize
from endoshot.loaders.pretrained import keeping_models
from endoshot.loaders.pretrained.model import load_network

MOST_MEAN = 1 << 29  # bytes of all replicates
OPSET = 18
SIGNATURE: dict[str, Any] = {
    "input_names": ["frames"],
    "output_names": ["scores"],
    "dynamic_axes": {"frames": {0: "N"}, "scores": {0: "N"}},
}
ROUNDING = 1e-4  # of a score, or of the largest if that is above 1


class Whole(nn.Module):
    """Normalisation, backbone, heads and their mean, in plain torch."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        backbone, head, _ = model.fitted.design
        self.backbone, self.colours = backbone, torch.tensor(backbone.normalization)
        self.frozen = load_network(backbone.pretrained) if backbone.frozen and backbone.pretrained else None
        self.networks, self.own_heads, self.heads = nn.ModuleList(), nn.ModuleList(), []
        for one in model.fitted.replicates:
            parameters, statistics = flat_layouts(backbone, one.vectors.shape[1], head)
            views = parameters.views(one.parameters) | statistics.views(one.statistics)
            tensors = {
                name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()
            }
            placed = head.for_lane(tensors, Widths(backbone.width, one.vectors.shape[1]))
            self.networks.append(backbone.module_over(tensors))
            inner = placed.own if isinstance(placed, WithExamples) else placed
            self.own_heads.extend(part for part in vars(inner).values() if isinstance(part, nn.Module))
            self.heads.append((placed, tensors, torch.from_numpy(one.vectors)))

    def forward(self, frames: Tensor) -> Tensor:
        images = (frames.float() / 255 - self.colours[0]) / self.colours[1]
        images = images if self.frozen is None else self.frozen(images.permute(0, 3, 1, 2))
        each = [
            head.scores(tensors, self.backbone.features(network, images), vectors)
            for network, (head, tensors, vectors) in zip(self.networks, self.heads, strict=True)
        ]
        return torch.stack(each).mean(0)


def write_onnx(model: Model, out: Path) -> None:
    origin = model.origin
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: a whole model is written as a .onnx file")
    require_frames(origin)
    model.in_use.check(out)
    sizes = [
        run.replicate(variant, i).weights.stat().st_size
        for run, variant, numbers in origin.parts
        for i in numbers
    ]
    if len(sizes) > 1 and sum(sizes) > MOST_MEAN:
        fold = f", or a fold such as {origin.parts[0].run.folder}" if len(origin.parts) > 1 else ""
        raise InputError(
            f"the mean of {len(sizes)} replicates would take {sum(sizes) >> 20:,} MiB, and the limit is "
            f"{MOST_MEAN >> 20} MiB. Export one with --replicate {origin.parts[0].numbers[0]}{fold}."
        )
    exact = replace(model, options=replace(model.options, precision="fp32", device="cpu"))
    if shown := model.examples:  # fitted anew, as their features depend on the precision
        options = replace(shown.inputs.options, precision="fp32")
        exact.examples = shown._replace(inputs=replace(shown.inputs, options=options))
    else:
        exact.fitted = model.fitted
    with keeping_models(model.kept):
        whole, size = Whole(exact).eval(), origin.record.settings.image_size
    random = np.random.default_rng(0)
    patterns = (Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (2, 5, 16))
    frames = np.stack([resize(pattern, size) for pattern in patterns])
    wanted = exact.frame_scores(frames)
    if origin.context != "none":
        log.warning(
            "The file holds no context: it scores each frame on its own, as `predict --context none` does. Its "
            "thresholds were chosen with context, and fit these scores less well."
        )

    metadata = _metadata(exact)
    log.info(f"Tracing {len(whole.heads)} replicate(s), and checking the file in ONNX Runtime")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = exact.scorer.compute.threads
    try:
        content = _trace(whole, torch.from_numpy(frames[:2]), metadata)  # the check takes three
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        error = np.abs(session.run(["scores"], {"frames": frames})[0] - wanted).max()
    except Exception as fault:  # the exporter and the runtime raise many kinds
        cause = "one file holds less than 2 GiB" if "2GiB" in str(fault) else str(fault)[:400]
        raise InputError(f"{origin.name} cannot be written as ONNX: {cause}") from fault
    if not error <= ROUNDING * max(1, np.abs(wanted).max()):
        raise InputError(
            f"{out} is not kept: in ONNX Runtime its scores differ from predict's by {error:.2g}"
        )
    with output_file(out) as path, whole_file(path) as partial:
        partial.write_bytes(content)
    like = "predict --precision fp32 --decoder pillow"
    log.info(f"On {len(frames)} synthetic frames, it is within {error:.1g} of `{like}`")


def _trace(whole: Whole, frames: Tensor, metadata: dict[str, str]) -> bytes:
    traced: Any = io.BytesIO()
    # The exporter turns its log on whatever `verbose` says, and would print the whole graph before an error.
    whole.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    # The tracer warns of every shape that it takes as fixed; the check shows whether one was not.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(whole, (frames,), traced, dynamo=False, opset_version=OPSET, **SIGNATURE)
    graph = onnx.load_from_string(traced.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(json.loads(metadata["names"]))
    onnx.helper.set_model_props(graph, metadata)
    return graph.SerializeToString()


def _metadata(model: Model) -> dict[str, str]:
    settings = model.origin.record.settings
    return {
        "names": json.dumps(model.names),
        "thresholds": json.dumps([None if np.isnan(value) else value for value in model.thresholds.tolist()]),
        "doubts": json.dumps(model.doubts),
        "image_size": str(settings.image_size),
        "crop": model.options.crop or str(model.origin.crop),
        "context": "none",
        "variant": model.origin.variant,
        "replicates": str(len(model.fitted.replicates)),
        "endoshot": endoshot.__version__,
    }
