import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from pictures import DECODERS, decoded, needs_av, needs_dali, picture, save_pictures, save_video

import endoshot
from endoshot.engine.cli import main
from endoshot.engine.lanes.device_data import place_data
from endoshot.loaders import store as store_module
from endoshot.loaders.common import checksum
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.source import Source
from endoshot.loaders.store import open_store

# Builds the store of the images in argv[1], and waits for a line of input after its first frame.
PAUSING_BUILDER = """
import sys
from pathlib import Path
from endoshot.loaders import store
from endoshot.loaders.common import log

def notify(line):
    if line.startswith("Decoded 1 "):
        print("paused", flush=True)
        input()

log.LINE_SECONDS = 0
sources = [store.Source(path) for path in sorted(Path(sys.argv[1]).iterdir())]
store.open_store(sources, 16, "pillow", None, notify)
"""


@pytest.fixture
def sources(tmp_path):
    return save_pictures(tmp_path / "images", 5)


@pytest.fixture
def builder(sources):
    """Another process, part of the way through building the store of `sources`."""
    command = [sys.executable, "-c", PAUSING_BUILDER, sources[0].path.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "paused\n"
        yield process
        process.kill()


def opened(sources, size=16, decoder="pillow"):
    """The store, and all that was said while opening it."""
    lines = []
    return open_store(sources, size, decoder, None, lines.append), "\n".join(lines)


def files(cache):
    return sorted(path.name for path in cache.rglob("*") if path.is_file() and path.name != "lock")


@pytest.mark.parametrize("decoder", DECODERS)
def test_rows_follow_the_sources_and_are_decoded_once(sources, decoder):
    sources = [sources[3], *sources]
    built, said = opened(sources, decoder=decoder)
    assert "Decoding 6 frames" in said
    assert np.array_equal(built.pixels, decoded(sources, decoder, 16)[0])
    torch.from_numpy(built.pixels).zero_()
    cached, said = opened(sources, decoder=decoder)
    assert said == ""
    assert np.array_equal(cached.pixels, decoded(sources, decoder, 16)[0])
    assert np.array_equal(cached.digests, built.digests)


def test_a_changed_file_replaces_the_store_even_at_equal_size_and_time(tmp_path, cache):
    [source] = save_pictures(tmp_path, 1, ".bmp")
    before, _ = opened([source])
    pixels, status = before.pixels.copy(), source.path.stat()
    while source.path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock may be coarse
        picture(9, 90, 60).save(source.path)
        os.utime(source.path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.path.stat().st_size == status.st_size
    after, said = opened([source])
    assert "out of date" in said
    assert np.array_equal(after.pixels, decoded([source], "pillow", 16)[0])
    assert not np.array_equal(after.digests, before.digests)
    assert np.array_equal(before.pixels, pixels), "a run that has the old store open keeps it"
    assert files(cache) == ["checked", "store.bin"]


def test_other_settings_get_a_store_of_their_own(sources):
    first, _ = opened(sources)
    assert opened(sources, size=8)[0].pixels.shape == (5, 8, 8, 3)
    assert np.array_equal(opened(sources[::-1])[0].pixels, first.pixels[::-1])
    assert opened(sources)[1] == ""
    choices = [("pillow", None), ("dali", None), ("dali", 0), ("dali", 1), ("pillow", 0)]
    names = [store_module.store_name(sources, 16, *choice) for choice in choices]
    assert [names.index(name) for name in names] == [0, 1, 2, 2, 0]


def test_another_decoder_version_rebuilds_and_an_absent_one_does_not(sources, monkeypatch):
    opened(sources)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    assert opened(sources)[1] == ""
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version="99")])
    assert "out of date" in opened(sources)[1]


@needs_av
def test_digests_follow_content_and_frame_number_not_place(sources, tmp_path):
    film = save_video(tmp_path / "images/film.mp4", 5)
    sources = [*sources, Source(film, 0), Source(film, 1)]
    copy = shutil.copytree(tmp_path / "images", tmp_path / "copy")
    digests = opened(sources)[0].digests
    assert digests.shape == (7, 16) and len(np.unique(digests, axis=0)) == 7
    assert np.array_equal(
        opened([Source(copy / path.name, frame) for path, frame, _ in sources])[0].digests, digests
    )
    opened(sources[5:], decoder="dali")
    assert opened(sources[5:], decoder="pillow")[1] == ""


def test_unreadable_sources_are_listed_until_they_are_repaired(sources):
    sources[1].path.write_bytes(b"")
    sources[4].path.unlink()
    for _ in ("built", "cached"):
        store, _ = opened(sources)
        assert store.unreadable == {1: "the file is empty", 4: "the file is missing"}
        assert store.pixels.any(axis=(1, 2, 3)).tolist() == [True, False, True, True, False]
    picture().save(sources[4].path)
    assert list(opened(sources)[0].unreadable) == [1]


@needs_dali
def test_notices_come_from_the_cache_too(tmp_path):
    sources = save_pictures(tmp_path, 1, ".gif")
    [notice] = opened(sources, decoder="dali")[0].notices
    cached, said = opened(sources, decoder="auto")
    assert "0.gif" in notice and cached.notices == [notice] and said == notice


def test_a_damaged_store_is_rebuilt(sources, cache):
    pixels = opened(sources)[0].pixels.copy()
    [path] = cache.rglob("store.bin")
    whole = path.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at:][1:] for at in (1000, pixels.size + 3, -40, -1)
    ]
    for damaged in [b"", whole[:2000], whole[:-1], whole + b"\0", *flipped]:
        path.write_bytes(damaged)
        store, said = opened(sources)
        assert "damaged" in said
        assert np.array_equal(store.pixels, pixels) and path.read_bytes() == whole


def test_a_second_process_waits_for_the_first_one_s_store(sources, builder, cache):
    lines = []

    def let_it_finish(line):
        lines.append(line)
        builder.stdin.write("\n")
        builder.stdin.flush()

    store = open_store(sources, 16, "pillow", None, let_it_finish)
    assert lines == ["Waiting for another process that is building or checking the frame store"]
    assert builder.wait() == 0
    assert np.array_equal(store.pixels, decoded(sources, "pillow", 16)[0])
    assert files(cache) == ["checked", "store.bin"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_the_run_after_a_killed_build_goes_on(sources, builder, cache, stop):
    builder.send_signal(stop)
    builder.wait()
    assert "store.bin" not in files(cache)
    store, said = opened(sources)
    assert "Decoding 4 frames to 16 x 16 with pillow; 1 more are kept" in said
    assert np.array_equal(store.pixels, decoded(sources, "pillow", 16)[0])
    assert files(cache) == ["checked", "store.bin"]


def test_a_build_that_goes_on_keeps_no_row_that_is_damaged_or_outdated(sources, cache, monkeypatch):
    def interrupt(line):
        if line.startswith("Decoded 4 "):
            raise KeyboardInterrupt

    monkeypatch.setattr("endoshot.loaders.common.log.LINE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        open_store(sources, 16, "pillow", None, interrupt)
    with next(cache.rglob("building.bin")).open("r+b") as file:
        file.write(bytes(100))
    picture(7, 40, 40).save(sources[1].path)
    sources[2].path.write_bytes(b"")
    store, said = opened(sources)
    assert "; 1 more are kept" in said
    shutil.rmtree(cache / "frames")
    fresh, _ = opened(sources)
    assert store.unreadable == fresh.unreadable == {2: "the file is empty"}
    for name in ("pixels", "digests", "contents"):
        assert np.array_equal(getattr(store, name), getattr(fresh, name))


def test_a_store_larger_than_all_memory_opens(tmp_path):
    frames = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // (3 * 2048 * 2048)
    shape, origin = (frames, 2048, 2048, 3), store_module.Origin("", {})
    with (tmp_path / "sparse.bin").open("wb") as file:
        file.seek(math.prod(shape) - 1)
        file.write(b"\7" + bytes(16 * frames))
        file.write(
            json.dumps(vars(origin) | {"unreadable": [], "notices": [], "contents": []}).encode() + bytes(32)
        )
    store = store_module._read(tmp_path / "sparse.bin", shape, origin, check=False)
    data = place_data(store.pixels, np.zeros((frames, 1), bool), torch.device("cpu"))
    assert data.pixels[-1, -1, -1].tolist() == [0, 0, 7]


def test_every_start_finds_one_flipped_bit_in_any_block(sources, cache, monkeypatch):
    monkeypatch.setattr(checksum, "BLOCK", 720)
    opened(sources)
    [path] = cache.rglob("store.bin")
    whole = path.read_bytes()
    for place in range(0, len(whole), 720):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert [store.state for store in endoshot.list_stores(verify=True)] == ["damaged"]
        assert "damaged" in opened(sources)[1] and path.read_bytes() == whole


def test_ranks_that_start_together_share_one_check(sources, monkeypatch):
    def check(file):
        checks.append([waiting.acquire(timeout=60) for _ in range(2 if not checks else 0)])
        return checksum.is_intact(file)

    def rank(number):
        return open_store(sources, 16, "pillow", None, lambda line: waiting.release())

    first, waiting, checks = opened(sources, 16)[0], threading.Semaphore(0), []
    monkeypatch.setattr(store_module, "is_intact", check)
    with ThreadPoolExecutor(3) as ranks:
        assert all(np.array_equal(store.pixels, first.pixels) for store in ranks.map(rank, range(3)))
    assert checks == [[True, True]]
    rank(0)
    assert len(checks) == 2


def test_the_cache_is_listed_and_pruned_but_for_what_is_in_use(sources, cache, capsys):
    for size in (8, 16):
        opened(sources, size)
    held, _ = opened(sources, 300)
    (cache / "frames/mine").mkdir()
    [old] = cache.glob("frames/5x8-*")
    for path in old.iterdir():
        os.utime(path, (time.time() - 40 * 86_400,) * 2)
    assert main(["cache"]) == 0
    listing = capsys.readouterr().out.splitlines()
    assert listing[2].split() == [old.name, "frames", "0.0", "MB", "40", "ready", str(sources[0].path)]
    assert listing[4].split()[2:7] == ["1.4", "MB", "0", "in", "use"]
    assert main(["cache", "--prune", "../frames"]) == 2
    assert [store.folder for store in endoshot.prune_stores(older_than=30)] == [old]
    assert main(["cache", "--prune"]) == 0
    assert sorted(path.name[:5] for path in cache.glob("frames/*")) == ["5x300", "mine"]
    del held
    [last] = cache.glob("frames/5x300*")
    last.symlink_to(moved := last.rename(cache / "elsewhere"))
    assert endoshot.prune_stores() == [] and "is a link" in capsys.readouterr().err
    last.unlink()
    moved.rename(last)
    assert len(endoshot.prune_stores()) == 1


@pytest.mark.parametrize("decoder", DECODERS)
def test_an_interrupt_leaves_no_store_and_no_thread(sources, cache, monkeypatch, decoder):
    def interrupt(line):
        if line.startswith("Decoded 1 "):
            raise KeyboardInterrupt

    monkeypatch.setattr("endoshot.loaders.common.log.LINE_SECONDS", 0)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        open_store(sources * 100, 16, decoder, None, interrupt)
    assert "store.bin" not in files(cache)
    assert set(threading.enumerate()) <= threads


def test_a_disk_that_is_too_small_is_refused_before_decoding(sources, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="ENDOSHOT_CACHE"):
        open_store(sources, 16, "pillow", None, pytest.fail)
    assert files(cache) == []


def test_building_holds_few_frames_in_memory(sources, monkeypatch):
    monkeypatch.setattr("endoshot.loaders.common.threads.MAX_THREADS", 2)
    opened(sources)
    tracemalloc.start()
    try:
        store, _ = opened(sources * 100, size=224)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < store.pixels.nbytes / 8
