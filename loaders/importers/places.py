"""Whether an image with a label's file name lies where that label points, or in another video's or split's folder."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from endoshot.loaders.importers.naming import split_named, video_key, video_number

PLAIN = re.compile(  # folders that hold a kind of file, and so tell no two images apart
    r"\.{1,2}|/|(jpeg|png|raw|all)?(images?|imgs?|frames?|pictures?|photos?)(dir)?|data|dataset|uploads?|default"
    r"|(tool)?(annotations?|anns?|labels?)(dir)?|xmls?|jsons?"
)


def lies_elsewhere(image: Path, root: Path, written: PurePosixPath, label_file: Path) -> bool:
    """`root` holds the images, and `label_file` names this one as `written`.

    Folders that only wrap the others may differ, as datasets are moved and renamed.
    """
    shared = next(folder for folder in image.parents if label_file.is_relative_to(folder))
    own = image.relative_to(max(shared, root, key=lambda folder: len(folder.parts))).parts[:-1]
    beside = label_file.relative_to(shared).parts[:-1]
    every = _telling(image.relative_to(root.parent).parts[:-1])
    if _are_siblings(_telling(written.parts[:-1]), every):
        return True
    is_foreign = written.is_absolute() or ":" in written.parts[0]  # of the machine that it was labelled on
    if not is_foreign and not _nest(_telling(written.parts[:-1]), _telling(own)):
        return True
    if _telling(written.parts[:-1]) and _telling(written.parts[:-1])[-1] in every:
        return False
    # Annotations/left goes with JPEGImages/left, and val/labels not with train/images.
    inner = image.relative_to(shared).parts[1:-1]
    return _are_siblings(_telling(beside), every) or not _nest(_telling(beside[1:]), _telling(inner))


def _telling(folders: Sequence[str]) -> list[str]:
    keys = (split_named(folder) or video_key(folder) for folder in folders)
    return [key for key in keys if not PLAIN.fullmatch(key)]


def _are_siblings(first: list[str], second: list[str]) -> bool:
    """Whether one has a folder like case01 or train where the other has case02 or val."""

    def kinds(folders: list[str], others: list[str]) -> set[str]:
        own = [folder for folder in folders if folder not in others]
        return {
            "split" if split_named(one) else "#" if video_number(one) else re.sub(r"\d+", "#", one)
            for one in own
        }

    return bool(kinds(first, second) & kinds(second, first))


def _nest(first: list[str], second: list[str]) -> bool:
    """Whether the shorter path's folders all come in the longer one, in their order."""
    shorter, longer = sorted((first, second), key=len)
    rest = iter(longer)
    return all(folder in rest for folder in shorter)
