"""Small answers that are slow to find, such as a model's width or a video's length, kept in the cache."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from endoshot.loaders.common.checksum import CHECKSUM_BYTES, append_checksum, is_intact
from endoshot.loaders.common.files import cache_dir, whole_file


def cached_fact(question: list[object], find: Callable[[], Any]) -> Any:
    """What `find` gives, as JSON keeps it. `question` holds all that this depends on."""
    path = cache_dir("facts") / hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]
    with suppress(OSError), path.open("rb") as file:
        if is_intact(file):
            return json.loads(file.read()[:-CHECKSUM_BYTES])
    answer = json.dumps(find()).encode()
    with suppress(OSError), whole_file(path) as partial, partial.open("w+b") as file:  # read-only, or full
        file.write(answer)
        append_checksum(file)
    return json.loads(answer)
