"""safetensors files with a checksum, so that damage is noticed instead of trained on."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from endoshot.engine.backbones.base import Tensors
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file

DTYPES = {torch.float32: "F32", torch.float64: "F64", torch.int64: "I64"}


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: Tensors, notes: dict[str, str]) -> str:
    total = zlib.crc32(repr(sorted(notes.items())).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(_bytes(tensor), zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def write_tensors(path: Path, tensors: Tensors, notes: dict[str, str]) -> None:
    """Straight from the tensors' memory.

    The library's `save` makes two copies of a checkpoint, and its `save_file` goes through a temporary file of its
    own, which a kill would leave behind. That file is for its owner only, and a full disk raises no OSError.
    """
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": notes | {"checksum": _checksum(tensors, notes)}}
    start = 0
    for name, tensor in ordered.items():
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, start + tensor.nbytes),
        }
        start += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with whole_file(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(map(_bytes, ordered.values()))


def write_array(path: Path, array: np.ndarray) -> None:
    """As a plain .npy file."""
    np.save(content := io.BytesIO(), array)  # writing to a file, NumPy would not say why that failed
    with whole_file(path) as partial:
        partial.write_bytes(content.getbuffer())


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names, notes = file.keys(), dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error})") from None
    if notes.pop("checksum", None) != _checksum(tensors, notes):
        raise InputError(f"{path} is damaged (its checksum is wrong)")
    return tensors, notes
