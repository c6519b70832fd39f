"""From a model's name to the folder that holds it, and its revision."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from endoshot.loaders.cache.facts import cached_fact
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.pretrained import OPEN_CLIP, OPEN_CLIP_CONFIG, library_versions
from endoshot.loaders.user_code import CODE_NAME

SMALL_FILES = ("*.json", "*.txt", "*.model")  # never a model's own code
HUB_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first kind that a repository has
OPEN_CLIP_WEIGHTS = ("open_clip*.safetensors", "open_clip*.bin")
WEIGHTS = ("*.safetensors", "*.bin", "*.pth")
LOADED = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?")  # the names of weights that the libraries take
VARIANT = re.compile(r"(?:pytorch_)?model\.(\w+)(-\d+-of-\d+)?")  # as in model.fp16.safetensors
TRAINER_FILES = {"training_args", "rng_state"}  # which end like weights
ADAPTER_FILES = ("adapter_model.*", "adapter_config.json")


class Location(NamedTuple):
    name: str
    folder: Path
    revision: str
    library: str


def content_digest(files: Iterable[Path]) -> str:
    """Of content alone, so that the files may move."""
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:40]


def _folder_revision(folder: Path, recorded: str | None) -> str:
    """The names of spare weights count too, as renaming them swaps the model. A stored run may have done without."""
    files = sorted(file for pattern in (*SMALL_FILES, *WEIGHTS) for file in folder.glob(pattern))
    digest = content_digest(filter(Path.is_file, files))
    spare = [file.name for file in files if any(map(file.match, WEIGHTS)) and not LOADED.fullmatch(file.stem)]
    if not spare or digest == recorded:
        return digest
    return hashlib.sha256(json.dumps([digest, spare]).encode()).hexdigest()[:40]


def is_code(name: str) -> bool:
    """Whether it is a user's `module:name`, and not a path with a colon."""
    is_path = name.startswith(("/", ".", "~")) or os.path.exists(name)
    return not is_path and bool(CODE_NAME.fullmatch(name))


def hub_name(name: str) -> str:
    """Without the prefix that model cards give it for open_clip and timm."""
    return re.sub(r"^hf[-_]hub:", "", name)


def locate(name: str, revision: str | None = None) -> Location:
    """A folder as it is now; a hub model at `revision`, or else at its newest. It is fetched once."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir() and not (folder / "run.json").exists():  # a run may be named after its model
        name, folder = str(folder.absolute()), _image_module(folder)
        revision = _folder_revision(folder, revision)
    elif folder.is_file():
        raise InputError(f"--backbone {name}: give the model's folder, or a .npy file of features")
    elif name.startswith(("/", ".", "~")):
        raise InputError(f"--backbone {name}: no such model folder")
    else:
        if "/" not in name:
            name = cached_fact(["repository", name, library_versions("timm")], lambda: _timm_repository(name))
        name = hub_name(name)
        snapshot = fetch(name, revision)
        folder, revision = _image_module(snapshot), snapshot.name
    library = library_of(folder)
    if not library or not _weights(folder):
        refuse_adapter(folder)
        if library:
            raise InputError(f"its weights are missing: {library} reads a .safetensors or .bin file")
        raise InputError(f"it has no config.json (transformers, timm) and no {OPEN_CLIP_CONFIG}")
    return Location(name, folder, revision, library)


def library_of(folder: Path) -> str | None:
    """Many open_clip models also come in the form of timm or transformers, which is then the one taken."""
    config = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else None
    if config and "architecture" in config:
        return "timm"
    is_whole = config and "auto_map" not in config and any(any(folder.glob(kind)) for kind in HUB_WEIGHTS)
    if not is_whole and (folder / OPEN_CLIP_CONFIG).is_file():
        return OPEN_CLIP
    return None if config is None else "transformers"


def weights_variant(folder: Path) -> str | None:
    """`fp16` if model.fp16.safetensors is all there is, as transformers must be told."""
    stems = [file.stem for file in _weights(folder)]
    variants = sorted({found[1] for found in map(VARIANT.fullmatch, stems) if found})
    if not variants or any(map(LOADED.fullmatch, stems)):
        return None
    if len(variants) > 1:
        raise InputError(f"it has several variants of its weights ({listed(variants)}). Keep only one there.")
    return variants[0]


def _weights(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHTS for file in folder.glob(pattern))


def modules_of(folder: Path) -> list[str]:
    """The subfolders in which sentence-transformers has saved the network, and then each step after it."""
    file = folder / "modules.json"
    return [module["path"] for module in json.loads(file.read_bytes())] if file.is_file() else [""]


def _image_module(folder: Path) -> Path:
    first = modules_of(folder)[0]
    if not first or (folder / "config.json").is_file():
        return folder
    refuse_steps(folder)
    return folder / first


def refuse_steps(folder: Path) -> None:
    """Those that sentence-transformers runs after an image model or a tower."""
    if steps := [step for step in modules_of(folder)[1:] if not step.endswith("Normalize")]:
        raise InputError(f"its modules.json adds {listed(steps)} to the network, which is not applied")


def refuse_checkpoints(location: Location) -> None:
    """Of several without a usual name, timm and open_clip would take the first."""
    stems = sorted({file.stem for file in _weights(location.folder)} - TRAINER_FILES)
    is_named = any(LOADED.fullmatch(stem.removeprefix("open_clip_")) for stem in stems)
    if location.library != "transformers" and len(stems) > 1 and not is_named:
        raise InputError(f"it has several checkpoints ({listed(stems)}). Keep only one there.")


def refuse_adapter(folder: Path) -> None:
    """The libraries pass over a PEFT adapter without a word, unless peft happens to be installed."""
    if files := [file for pattern in ADAPTER_FILES for file in sorted(folder.glob(pattern))]:
        raise InputError(
            f"it has a PEFT adapter such as LoRA ({files[0].name}), which is not applied. Merge it with peft's "
            "merge_and_unload(), save that model to a new folder, and name the folder."
        )


def _timm_repository(name: str) -> str:
    import timm

    if not timm.is_model(name):
        close = get_close_matches(name, timm.list_models(), n=1)
        raise InputError(
            f"--backbone {name}: this is no DenseNet of ours, folder, hub name (owner/model) or timm model"
            + (f"; did you mean {close[0]!r}?" if close else "")
        )
    repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    if not repository:
        raise InputError(f"--backbone {name}: timm has no weights for it on the hub")
    return str(repository)


def fetch(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, name, revision=revision)
    for weights in (*HUB_WEIGHTS, *OPEN_CLIP_WEIGHTS):
        folder = Path(download(allow_patterns=[*SMALL_FILES, weights], ignore_patterns="*/*"))
        if (module := _image_module(folder)) != folder:
            download(allow_patterns=[f"{module.name}/{kind}" for kind in (*SMALL_FILES, weights)])
        if any(module.glob(weights)) and (weights in OPEN_CLIP_WEIGHTS or library_of(module) != OPEN_CLIP):
            break
    return folder
