"""Sources into frames: images through the chosen decoder, videos through PyAV."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from endoshot.loaders.cache.facts import cached_fact
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import file_state
from endoshot.loaders.common.log import Note
from endoshot.loaders.media import dali_decoder, pillow_decoder
from endoshot.loaders.media.crop import Crop
from endoshot.loaders.media.resize import resize
from endoshot.loaders.media.video import intact_frames, past_the_end, read_pictures
from endoshot.loaders.pretrained import library_versions
from endoshot.loaders.source import Pixels, Source, UnreadableError

T = TypeVar("T")
PROBE_SIZE = 32
COUNT_FORMAT = 2  # raise it when the number of frames that a video gives changes


def choose_decoder(name: str) -> str:
    """Resolve `auto`, `dali` or `pillow` to the decoder that will run, without importing DALI."""
    if name not in ("auto", "dali", "pillow"):
        raise InputError(f"--decoder {name}: choose auto, dali or pillow")
    installed = find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None
    if name == "dali" and not installed:
        raise InputError("--decoder dali: DALI is not installed. Install it, or use --decoder pillow.")
    return "dali" if installed and name != "pillow" else "pillow"


def with_decoder(name: str, use: Callable[[str], T], note: Note) -> T:
    """Call `use` with the decoder that `name` stands for. Under `auto`, Pillow follows a DALI that cannot start."""
    try:
        return use(choose_decoder(name))
    except dali_decoder.DaliStartError as error:
        if name != "auto":
            raise
        note(f"Decoding with Pillow, as DALI cannot start: {error.cause}")
    return use("pillow")


def working_decoder(name: str, gpu: int | None, note: Note) -> str:
    """As `choose_decoder`, but `auto` is DALI only if that starts on this device."""

    def start(decoder: str) -> str:
        if (name, decoder) == ("auto", "dali"):
            dali_decoder.Pipeline(PROBE_SIZE, gpu).close()
        return decoder

    return with_decoder(name, start, note)


def decode(
    sources: Sequence[Source],
    size: int,
    decoder: str,
    gpu: int | None,
    note: Note,
    take: dali_decoder.Take | None = None,
) -> Generator[tuple[int, Pixels | str], None, None]:
    """Yield (index into `sources`, its frame or the cause why it is unreadable).

    Each source comes once, in no promised order, and only a few frames are held at a time. `gpu` is the
    device that DALI decodes on, or None for the CPU. `note` hears of files that Pillow took over, and of
    videos whose first frames cannot be decoded. Without `take`, all frames are on the host.
    """
    for crop in dict.fromkeys(source.crop for source in sources if source.frame is None):
        images = ((i, one.path) for i, one in enumerate(sources) if one.frame is None and one.crop == crop)
        if working_decoder(decoder, gpu, note) == "dali":
            yield from dali_decoder.decode_images(images, size, gpu, note, crop, take)
        else:
            yield from pillow_decoder.decode_images(images, size, crop)

    def video_of(index: int) -> tuple[str, Crop]:
        return str(sources[index].path), sources[index].crop

    in_videos = sorted((i for i, source in enumerate(sources) if source.frame is not None), key=video_of)
    for (path, crop), indices in itertools.groupby(in_videos, key=video_of):
        wanted: dict[int, list[int]] = {}
        for index in indices:
            wanted.setdefault(sources[index].frame or 0, []).append(index)
        yield from _decode_video(Path(path), wanted, size, crop, note)


def readable(decoded: Iterable[tuple[int, T | str]], causes: dict[int, str]) -> Iterator[tuple[int, T]]:
    """The frames of `decode`. The rest goes into `causes`."""
    for index, frame in decoded:
        if isinstance(frame, str):
            causes[index] = frame
        else:
            yield index, frame


def unreadable_reason(source: Source) -> str | None:
    """Why a source is unreadable, as far as that shows without decoding it; None if nothing shows."""
    if source.frame is not None:
        frames, damage = count_frames(source.path)
        return None if 0 <= source.frame < frames else damage or past_the_end(frames)
    try:
        pillow_decoder.check_file(source.path)
        with (
            contextlib.suppress(UnreadableError),
            source.path.open("rb") as content,
            pillow_decoder.open_image(source.path, content),
        ):
            return None
        pillow_decoder.read_image(source.path)  # which may yet mend it
        return None
    except UnreadableError as error:
        return error.cause


def _decode_video(
    path: Path, wanted: dict[int, list[int]], size: int, crop: Crop, note: Note
) -> Iterator[tuple[int, Pixels | str]]:
    try:
        for number, picture in read_pictures(path, list(wanted), note):
            frame = resize(picture, size, crop)
            for index in wanted.pop(number):
                yield index, frame
    except UnreadableError as error:
        for index in itertools.chain.from_iterable(wanted.values()):
            yield index, error.cause


def count_frames(video: Path) -> tuple[int, str]:
    """Those that can be read, and why no more, if it is damaged. Cached, as that can take decoding them all."""
    return _count_frames(video.absolute(), file_state(video).decode())


@functools.lru_cache(maxsize=4096)
def _count_frames(video: Path, state: str) -> tuple[int, str]:
    question = ["frames", COUNT_FORMAT, str(video), state, library_versions("av")]
    try:
        return tuple(cached_fact(question, lambda: intact_frames(video)))
    except UnreadableError as error:
        return 0, error.cause
