"""From image files to the stored features of a frozen model, against transformers, ONNX Runtime and OpenVINO."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from endoshot.bench.cases.feature_peers import BATCHES, at_best_batch, read_image
from endoshot.bench.cases.pictures import HD, SMALL, write_pictures
from endoshot.bench.setup import COMPILED_PEER, Setup
from endoshot.bench.timing.ceiling import precisions, same_terms
from endoshot.bench.timing.harness import Harness
from endoshot.bench.timing.results import Candidate, Measurement, Offers, Results, Target, speedup, within
from endoshot.engine.backbones.embedder import Engine
from endoshot.engine.backbones.extractor import Extractor
from endoshot.engine.backbones.feature_store import open_features
from endoshot.engine.device.machine import usable_cores
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir
from endoshot.loaders.common.log import log, quiet
from endoshot.loaders.decode import working_decoder
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.pretrained.model import describe, load_network
from endoshot.loaders.source import Source

MODELS = {"siglip": "google/siglip-base-patch16-224", "dinov2": "facebook/dinov2-small"}
FRAMES = {"siglip": 32, "dinov2": 96, "tiny": 32}  # of a repetition: about ten seconds on two cores
PRECISIONS = {
    "endoshot": ("fp32", "bf16", "int8"),
    "eager": ("fp32", "bf16"),
    COMPILED_PEER: ("fp32", "bf16"),
    "onnxruntime": ("fp32", "int8"),
    "openvino": ("fp32", "bf16"),
}
PACKAGES = {"onnxruntime": ("onnx", "onnxruntime"), "openvino": ("onnx", "openvino")}
COMPARED = 16  # frames
CHOICES = (*MODELS, *PRECISIONS)
CONDITIONS = {"backbone": "frozen", "image_size": "the model's", "batch_size": "the best"}
# Loose, as they only keep a wrong result from being timed. The table shows what rounding does.
LEAST_COSINE = {"fp32": 0.995, "bf16": 0.98, "int8": 0.5}
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}  # both have it on by default
NOTE = (
    "Files are synthetic JPEGs. Peers decode with Pillow on all cores, at the best of the batch sizes "
    f"{BATCHES}. Loading a model is not timed; starting endoshot's decoder and opening its store are. vs eager and "
    f"cosine (the least of {COMPARED} frames): against eager fp32. ceiling: of the row's precision; for int8, of fp32."
)


class Task(NamedTuple):
    """The files, the features that eager fp32 gives the first of them, and the operations for all of them."""

    case: str
    model: Pretrained
    folder: Path
    paths: list[Path]
    want: np.ndarray
    operations: int


def make_task(case: str, name: str, folder: Path, paths: list[Path]) -> Task:
    model = describe(name, None)
    network = load_network(model).requires_grad_(False)
    images = torch.from_numpy(np.stack([read_image(model, path) for path in paths[:COMPARED]]))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses fused attention
        network(images[:1])
    want = torch.cat([network(some) for some in images.split(4)]).numpy()
    return Task(case, model, folder, paths, want, len(paths) * counter.get_total_flops())


def _tiny_vit(folder: Path) -> str:
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    ViTModel(ViTConfig(image_size=32, **sizes)).save_pretrained(folder)
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def _fill_store(task: Task, extractor: Extractor) -> np.ndarray:
    shutil.rmtree(cache_dir("features"))
    sources, unflipped = [*map(Source, task.paths)], np.repeat([[True], [False]], len(task.paths), 1)
    return np.array(open_features(sources, unflipped, extractor).features)


def _prepare(name: str, precision: str, setup: Setup, task: Task) -> Offers:
    with same_terms(setup) as compute, quiet(True):
        compute, frames = replace(compute, precision=precision), len(task.paths)
        if name == "endoshot":
            os.environ["ENDOSHOT_CACHE"] = str(task.folder / "cache")
            decoder = working_decoder("auto", compute.device.index, log.warning)
            extractor = Extractor(task.model, Engine(compute.device, precision, "fused"), decoder)
            repeat: Callable[[], np.ndarray] = partial(_fill_store, task, extractor)
            if decoder != "pillow":  # whose resizing rounds otherwise, which is not the engine's error
                plain = Extractor(task.model, Engine(compute.device, "fp32", "reference"), decoder)
                task = task._replace(want=_fill_store(task._replace(paths=task.paths[:COMPARED]), plain))
        else:
            batch, repeat = at_best_batch(name, task.model, compute, task.folder, task.paths)
            name = f"{name} at batch {batch}"
        m = Measurement(task.case, repeat, frames, "frames", candidate=name, operations=task.operations)
        found = torch.tensor(repeat()[:COMPARED])
        m.cosine = float(torch.cosine_similarity(found, torch.tensor(task.want)).min())
        m.checked = within("1 - cosine", abs(1 - m.cosine), 1 - LEAST_COSINE[precision])
        yield [m]


def _targets(case: str, timed: list[Measurement], device: str) -> list[Target]:
    def best(start: str, *wanted: str) -> Measurement | None:
        """The fastest whose name begins so, or of all peers."""
        named = [m for m in timed if (m.candidate.startswith(start) if start else m.peer)]
        return max((m for m in named if m.precision in wanted), key=lambda m: m.rate, default=None)

    if device != "cpu":
        ours = best("endoshot", "bf16")
        return [Target("siglip, frames/s", ours.rate, ">=", 5000)] if ours and case == "siglip" else []
    return [
        Target(f"{case} in {precision} against {theirs.candidate}", speedup(ours, theirs), ">=", goal)
        for precision, theirs, goal in (
            ("fp32", best("eager", "fp32"), 1.3),
            ("fp32", best("", "fp32"), 1),
            ("bf16", best("eager", "bf16"), 1.6),
            ("bf16", best("", "bf16"), 1),
            ("int8", best("", "fp32", "bf16"), 2),
            ("int8", best("", "int8"), 1),
        )
        if theirs and (ours := best("endoshot", precision))
    ]


def run(setup: Setup, scratch: Path) -> Results:
    results, entries = Results([], notes=[NOTE]), []
    usable = {"fp32", *precisions(setup)}
    if setup.device == "cpu":
        usable.add("int8")
    for name in setup.chosen([*PRECISIONS]):
        if missing := [package for package in PACKAGES.get(name, ()) if not find_spec(package)]:
            results.notes.append(f"Skipped {name}: {missing[0]} is not installed. The extra `bench` has it.")
        elif name in PACKAGES and setup.device != "cpu":
            results.notes.append(f"Skipped {name}: it is timed only under --device cpu.")
        else:
            entries += [(name, precision) for precision in PRECISIONS[name] if precision in usable]
    for case in ["tiny"] if setup.quick else setup.chosen([*MODELS]):
        (scratch / case).mkdir()
        frames = FRAMES[case] * max(1, usable_cores() // 2)
        paths = write_pictures(scratch / case, ".jpg", SMALL if setup.quick else HD, frames)
        try:
            task = make_task(case, MODELS.get(case) or _tiny_vit(scratch / "vit"), scratch / case, paths)
        except InputError as error:
            results.notes.append(f"Skipped {case}: {' '.join(str(error).split())}")
            continue
        candidates = [
            Candidate(n, partial(_prepare, n, p, setup, task), n != "endoshot", p) for n, p in entries
        ]
        with mock.patch.dict(os.environ, NO_TELEMETRY), Harness(setup, rounds=3, seconds=1) as harness:
            found = harness.race(case, candidates)
        timed = [m for m in found if not m.failure]
        eager = [m.rate for m in timed if m.candidate.startswith("eager") and m.precision == "fp32"]
        for m in timed:
            m.over_eager = m.rate / eager[0] if eager else None
        results.measurements += found
        results.targets += _targets(case, timed, setup.device)
    return results
