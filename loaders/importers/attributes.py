"""Class names in the JSON that labelling tools keep for a region or an image."""

from collections.abc import Mapping, Sequence
from typing import Any

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.tables.csv_io import name_key


def region_labels(region: Mapping[str, Any]) -> list[str]:
    """Of a result in Label Studio. Raises TypeError for one that holds for a part of a video."""
    if region.keys() & {"sequence", "ranges", "start"}:
        raise TypeError("it labels a part of a video")
    names = [name for key, own in region.items() if key.endswith(("labels", "choices")) for name in own]
    return [name.strip() for name in (*names, *(path[-1] for path in region.get("taxonomy", ())))]


def ticked(value: Any) -> list[str]:
    """Of an attribute in VIA, which holds a name or checkboxes."""
    names = [value] if isinstance(value, str) else [name for name, is_set in value.items() if is_set]
    return [name.strip() for name in names if name.strip()]


class Attributes:
    """Labellers may answer several questions, such as tool, phase and quality. Only the `chosen` ones name classes."""

    def __init__(self, chosen: Sequence[str]) -> None:
        self._chosen, self._found = set(map(name_key, chosen)), dict[str, str]()

    def labels(self, attribute: str, names: list[str]) -> list[str]:
        if names:
            self._found.setdefault(name_key(attribute), f"{attribute} (such as {names[0][:40]!r})")
        return names if not self._chosen or name_key(attribute) in self._chosen else []

    def finish(self, source: object) -> None:
        if self._chosen - self._found.keys() or (not self._chosen and len(self._found) > 1):
            raise InputError(
                f"{source}: say with --attributes which of its attributes hold the classes; it has "
                f"{listed(self._found.values()) or 'none'}"
            )
