"""Frames of video files, through PyAV.

A frame's number is its place in what the decoder puts out, which is presentation order. Nothing seeks:
timestamps do not give frame numbers where the rate varies. For the same reason, reading ends at the first
damage, since a lost frame would shift every number after it.
"""

import contextlib
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from endoshot.loaders.errors import InputError
from endoshot.loaders.packets import whole_packets
from endoshot.loaders.resize import resize
from endoshot.loaders.source import UnreadableError, check_pixels, file_problem

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

# A playlist that is named like a video would otherwise make FFmpeg open other files and addresses.
OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf", "protocol_whitelist": "file"}


class VideoInfo(NamedTuple):
    """A video's number of frames and its mean frames per second."""

    frames: int
    fps: float


def probe_video(path: Path) -> VideoInfo:
    """Count a video's frames without decoding them. Raises InputError for an unreadable file."""
    with _open(path) as (container, stream):
        frames = sum(
            1 for packet in whole_packets(path, container, stream) if packet.size and not packet.is_discard
        )
        return VideoInfo(frames, float(stream.average_rate or stream.guessed_rate or 0))


def read_video(
    path: Path, size: int, wanted: Collection[int] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (frame number, uint8 [size, size, 3]) in rising order, for `wanted` or else for every frame.

    Raises InputError, after yielding the frames before it, at damage or at a wanted frame past the end.
    """
    for number, picture in read_pictures(path, wanted):
        yield number, resize(picture, size)


def read_pictures(path: Path, wanted: Collection[int] | None) -> Iterator[tuple[int, Image.Image]]:
    """`read_video` without the resize. The pass ends with the last wanted frame."""
    left = None if wanted is None else set(wanted)
    if left is not None and not left:
        return
    number = 0
    with _open(path) as (container, stream):
        stream.thread_type = "AUTO"
        for packet in whole_packets(path, container, stream):
            for frame in stream.decode(packet):
                if frame.is_corrupt:
                    raise UnreadableError(f"the video is damaged at frame {number}", path)
                if left is None or number in left:
                    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
                    yield number, picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
                if left is not None:
                    left.discard(number)
                    if not left:
                        return
                number += 1
    if left or not number:
        raise UnreadableError(past_the_end(number), path)


def past_the_end(frames: int) -> str:
    """The cause given for a frame number that a video of `frames` frames lacks."""
    return f"the video has only {frames} frames, numbered from 0"


@contextlib.contextmanager
def _open(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    if cause := file_problem(path):
        raise UnreadableError(cause, path)
    if find_spec("av") is None:
        raise InputError(f"{path}: reading a video needs PyAV; install the package av")
    import av

    try:
        with av.open(str(path.absolute()), container_options=OPTIONS, metadata_errors="ignore") as container:
            stream = next(iter(container.streams.video), None)
            if stream is None or stream.codec_context is None:
                raise UnreadableError("the file holds no video that FFmpeg can decode", path)
            check_pixels(path, stream.width, stream.height)
            yield container, stream
    except av.FFmpegError as error:
        raise UnreadableError(
            f"it is not a video, or is truncated or damaged ({error.strerror})", path
        ) from error
