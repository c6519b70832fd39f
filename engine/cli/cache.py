"""List the frame and feature stores in the cache with their sizes, or remove them."""

from argparse import ArgumentParser, Namespace

from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prune", nargs="*", metavar="STORE", help="remove these stores, or all; one that is in use stays")
    add("--older-than", type=float, default=0, metavar="DAYS", help="prune only what was unused that long")
    add("--verify", action="store_true", help="read all of each frame store, to find damage")


def run(arguments: Namespace) -> int:
    from endoshot.loaders.cache.listing import list_stores, prune_stores

    if arguments.prune is not None:
        removed = prune_stores(arguments.prune, arguments.older_than)
        print(f"Removed {len(removed)} store(s), {_size(sum(store.bytes for store in removed))}")
    elif arguments.older_than:
        raise InputError("--older-than goes with --prune")
    stores = list_stores(arguments.verify)
    print(f"{cache_dir('')} holds {len(stores)} store(s), {_size(sum(store.bytes for store in stores))}")
    rows = [[s.folder.name, s.kind, _size(s.bytes), f"{s.idle_days:.0f}", s.state, s.source] for s in stores]
    if rows:
        header = ["store", "of", "size", "days unused", "state", "first frame"]
        print(*aligned([header, *rows], left=(0, 1, 4, 5)), sep="\n")
    return 0


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
