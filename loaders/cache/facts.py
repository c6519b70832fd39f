"""Small answers that are slow to find, such as a model's width or a video's length, kept in the cache."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from endoshot.loaders.common.checksum import read_cached, write_cached
from endoshot.loaders.common.files import cache_dir


def cached_fact(question: list[object], find: Callable[[], Any]) -> Any:
    """What `find` gives, as JSON keeps it. `question` holds all that this depends on."""
    path = cache_dir("facts") / hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]
    if (answer := read_cached(path)) is None:
        write_cached(path, answer := json.dumps(find()).encode())
    return json.loads(answer)
