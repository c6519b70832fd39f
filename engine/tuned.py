"""What has been measured on this model of GPU and is kept for later runs."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from filelock import FileLock

from endoshot.engine.backends.fused import fused_backbone
from endoshot.engine.buffers import Buffers
from endoshot.engine.jobs import Shape
from endoshot.engine.machine import Compute, hardware, versions
from endoshot.loaders.files import cache_dir, write_json


def with_tiles(compute: Compute, shape: Shape, notify: Callable[[str], None]) -> Compute:
    """Give `fused` on a GPU its tile sizes, which are tuned once per device and shape, before any capture."""
    if compute.device.type != "cuda" or compute.backend != "fused":
        return compute
    from endoshot.kernels.dense.gpu.tuning import TILES_VERSION, tune

    def measure() -> dict[str, Any]:
        notify("Tuning tile sizes for this GPU, once")
        return tune(lambda primitives: fused_backbone(shape, compute, Buffers(shape, compute), primitives))

    question = [TILES_VERSION, shape[:3], compute.precision]
    return replace(compute, tiles=remembered("tiles", compute.device, question, measure))


def remembered(
    kind: str, device: torch.device, question: Any, measure: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The cached answer for this model of GPU and these versions; measured anew if there is none that is sound.

    An answer marked `provisional` is not kept.
    """

    def digest(content: Any) -> str:
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]

    card = {key: value for key, value in hardware(device).items() if key.startswith("gpu")}
    path = cache_dir(kind) / f"{digest([card, versions(), question])}.json"
    with FileLock(path.with_suffix(".lock")):
        try:
            stored = json.loads(path.read_bytes())
            if stored["digest"] == digest(stored["answer"]):
                return dict(stored["answer"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        answer = measure()
        if not answer.get("provisional"):
            write_json(path, {"answer": answer, "digest": digest(answer)})
        return answer
