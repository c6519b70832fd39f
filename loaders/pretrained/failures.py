"""Why a library could not fetch or load a model, in words that say what to do."""

import json
import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

from endoshot.loaders.common.errors import listed

LFS_POINTER, ZIP = b"version https://git-lfs", b"PK\x03\x04"
MODEL_FILES = (".safetensors", ".bin", ".pth", ".json", ".txt", ".model")
NOT_ZIPPED = "not in the zipfile format"  # torch 2.16's words, for any such file
OLD_START = b"\x80\x02\x8a\n"  # of the magic number, pickled
OLD_FORMAT = (
    "has the format of PyTorch before 1.6, which your torch no longer reads safely. If you trust it, save it anew: "
    "torch.save(torch.load(FILE, 'cpu', weights_only=False), COPY)."
)


def explain(error: BaseException, name: str) -> str:
    """A damaged file; or else the cause, if known, and the library's words. `name` is a hub name or a folder."""
    if damage := _damaged_files(Path(os.path.expanduser(name))):
        return damage
    cause = _known_cause(error) or "this model cannot be loaded."
    return f"{cause}\n{type(error).__name__}: {str(error)[:600]}"


def _damaged_files(folder: Path) -> str | None:
    files = sorted(f for f in (*folder.glob("*"), *folder.glob("[0-9]_*/*")) if f.suffix in MODEL_FILES)
    if links := [file.name for file in files if not file.exists()]:
        return f"it has a broken link in place of {listed(links)}. Copy the folder with `cp -rL`."
    if pointers := [file.name for file in files if starts_with(file, LFS_POINTER)]:
        return f"it has only a Git LFS pointer in place of {listed(pointers)}. Run `git lfs pull` in that folder."
    if cut := [file.name for file in files if starts_with(file, ZIP) and not zipfile.is_zipfile(file)]:
        return f"it has only the start of {listed(cut)}. Download or copy it again."
    return None


def starts_with(path: Path, start: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def _known_cause(error: BaseException) -> str | None:
    from huggingface_hub import errors as hub
    from safetensors import SafetensorError

    match error:
        case hub.GatedRepoError():
            return "the hub gates this model. Accept its terms on its page, and run `hf auth login`."
        case hub.RepositoryNotFoundError() | hub.HFValidationError():
            return "there is no such folder, and the hub shows no such model. A private one needs `hf auth login`."
        case hub.LocalEntryNotFoundError() | hub.OfflineModeIsEnabled() | hub.HfHubHTTPError():
            # Before version 1.0, the first of these is a kind of the last, though the hub may never have answered.
            source = error.__cause__ if isinstance(error, hub.LocalEntryNotFoundError) else error
            what = (
                "answered with an error" if isinstance(source, hub.HfHubHTTPError) else "could not be reached"
            )
            return f"this is no folder, or it needs a file from the hub, and the hub {what}."
        case _ if "trust_remote_code" in str(error):
            return "it needs code that comes with it, which is never run. If you trust that, load it in a MODULE:NAME."
        case _ if NOT_ZIPPED in str(error):
            return f"its weights file is damaged, or {OLD_FORMAT}"
        case pickle.UnpicklingError():
            return "its weights file is damaged, or holds code, which is never run. Save only the state dict."
        case _ if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
            return "its weights file is damaged or cut short. Download or copy it again."
        case _ if "ignore_mismatched_sizes" in str(error) or "size mismatch for" in str(error):
            return "its weights have other shapes than its config.json says. Are both from the same model?"
        case json.JSONDecodeError():
            return "one of its .json files is damaged."
    inner = error.__cause__ or error.__context__  # transformers wraps most errors in an OSError of its own
    return _known_cause(inner) if inner else None
