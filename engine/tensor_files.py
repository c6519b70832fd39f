"""safetensors files with a checksum, so that damage is noticed instead of trained on."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from endoshot.engine.weights import Tensors
from endoshot.loaders.errors import InputError
from endoshot.loaders.files import whole_file


def _checksum(tensors: Tensors, notes: dict[str, str]) -> str:
    total = zlib.crc32(repr(sorted(notes.items())).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(
            tensor.reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total)
        )
    return f"{total:08x}"


def write_tensors(path: Path, tensors: Tensors, notes: dict[str, str]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with whole_file(path) as partial:
        # Through Python's own write, so that a full disk is an OSError like any other.
        partial.write_bytes(save(tensors, notes | {"checksum": _checksum(tensors, notes)}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names, notes = file.keys(), dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error})") from None
    if notes.pop("checksum", None) != _checksum(tensors, notes):
        raise InputError(f"{path} is damaged (its checksum is wrong)")
    return tensors, notes
