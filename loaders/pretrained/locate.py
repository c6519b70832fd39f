"""From a model's name to the folder that holds it, and its revision."""

import hashlib
import json
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from endoshot.loaders.cache.facts import cached_fact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.pretrained import library_versions

SMALL_FILES = ("*.json", "*.txt", "*.model")  # never a model's own code
HUB_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first kind that a repository has
WEIGHTS = ("*.safetensors", "*.bin", "*.pth")
LOADED = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?")  # the names of weights that the libraries take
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


def locate(name: str, revision: str | None = None) -> Location:
    """A folder as it is now; a hub model at `revision`, or else at its newest. It is fetched once."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "run.json").exists():  # a run may be named after its model
        name, revision = str(folder.absolute()), _folder_revision(folder, revision)
    elif folder.is_file():
        raise InputError(f"--backbone {name}: give the model's folder, or a .npy file of features")
    elif name.startswith(("/", ".", "~")):
        raise InputError(f"--backbone {name}: no such model folder")
    else:
        if "/" not in name:
            name = cached_fact(["repository", name, library_versions("timm")], lambda: _timm_repository(name))
        folder = fetch(name, revision)
        revision = folder.name
    has_config = (folder / "config.json").is_file()
    if not has_config or not any(any(folder.glob(pattern)) for pattern in WEIGHTS):
        refuse_adapter(folder)
        if has_config:
            raise InputError(f"--backbone {name}: its weights are missing (such as model.safetensors)")
        raise InputError(f"--backbone {name}: has no config.json, so it is no transformers or timm model")
    is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
    return Location(name, folder, revision, "timm" if is_timm else "transformers")


def refuse_adapter(folder: Path) -> None:
    """The libraries pass over a PEFT adapter without a word, unless peft happens to be installed."""
    for pattern in ADAPTER_FILES:
        for file in sorted(folder.glob(pattern)):
            raise InputError(
                f"it has a PEFT adapter such as LoRA ({file.name}), which is not applied. Merge it with peft's "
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

    for weights in HUB_WEIGHTS:
        wanted = [*SMALL_FILES, weights]
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
        )
        if any(folder.glob(weights)):
            break
    return folder
