"""Frames of video files, through PyAV.

A frame's number is its place in what the decoder puts out, which is presentation order. Nothing seeks:
timestamps do not give frame numbers where the rate varies. For the same reason, reading ends at the first
damage, since a lost frame would shift every number after it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import file_state
from endoshot.loaders.common.log import Note
from endoshot.loaders.media.clock import JOINT_AHEAD, frame_seconds, true_rate
from endoshot.loaders.media.packets import RAW_STREAMS, may_end_anywhere, whole_packets
from endoshot.loaders.source import UnreadableError, check_pixels, file_problem

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream

# FFmpeg gets the open file and no protocol, or a playlist would make it open other files and addresses.
OPTIONS = {"protocol_whitelist": "none"}
FRAMED_CONTAINERS = {"mov", "matroska"}
FRAMED_CODECS = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "rawvideo"}
TRIED_PACKETS = 32
PAST_THE_END = "the video has only"


class VideoInfo(NamedTuple):
    """A video's number of frames and its mean frames per second."""

    frames: int
    fps: float


class Probed(NamedTuple):
    """Of the frames before the first damage."""

    info: VideoInfo
    notices: list[str]
    stamps: np.ndarray | None = None
    """If the frames were decoded."""
    damage: str = ""


def probe_video(path: Path, note: Note = lambda notice: None) -> VideoInfo:
    """Count the frames that the decoder gives. Raises InputError for an unreadable file.

    That takes decoding them all, unless the format has a packet for each frame and the first packets bear that out.
    `note` hears of leading frames that cannot be decoded.
    """
    info, notices, _, damage = _probe(path, file_state(path))
    if damage:
        raise UnreadableError(damage, path)
    for notice in notices:
        note(notice)
    return info


def intact_frames(path: Path) -> tuple[int, str]:
    """How many frames `read_pictures` gives, and the damage that ends them, if any. Raises InputError if none."""
    probed = _probe(path, file_state(path))
    return probed.info.frames, probed.damage


def frame_times(path: Path) -> np.ndarray:
    """Each frame's second, as a player shows it, up to the first damage."""
    info, _, stamps, _ = _probe(path, file_state(path))
    with _open(path) as (container, stream):
        if stamps is None:
            shown = (one for one in container.demux(stream) if one.size and not one.is_discard)
            stamps = np.array([one.pts for one in shown], float) * float(stream.time_base or math.nan)
        # AVI's stamps run a frame late where it has B-frames.
        micros = None if container.format.name == "avi" else container.start_time
        start = None if micros is None else micros / 1e6
        return frame_seconds(stamps, info.fps, may_end_anywhere(container), start)


def read_pictures(
    path: Path, wanted: Collection[int], note: Note = lambda notice: None
) -> Iterator[tuple[int, Image.Image]]:
    """Yield the wanted frames with their numbers, in rising order. The pass ends with the last of them.

    Raises InputError, after yielding the frames before it, at damage or at a wanted frame past the end.
    """
    left, number = set(wanted), 0
    with _open(path) as (container, stream):
        for frame in _frames(path, stream, whole_packets(path, container, stream, note), note):
            if number in left:
                yield number, _as_shown(frame)
                left.remove(number)
            if not left:
                return
            number += 1
    raise UnreadableError(past_the_end(number), path)


def past_the_end(frames: int) -> str:
    """The cause given for a frame number that a video of `frames` frames lacks."""
    return f"{PAST_THE_END} {frames} frames, numbered from 0" if frames else "no frame of it can be decoded"


@functools.lru_cache(maxsize=1 << 16)
def _probe(path: Path, state: bytes) -> Probed:
    notices: list[str] = []
    with contextlib.suppress(UnreadableError), _open(path) as (container, stream):
        is_framed = stream.cctx.codec.canonical_name in FRAMED_CODECS
        if is_framed and FRAMED_CONTAINERS.intersection(container.format.name.split(",")):
            packets = (one for one in whole_packets(path, container, stream, notices.append) if one.size)
            first = list(itertools.islice(packets, TRIED_PACKETS))
            shown = sum(not packet.is_discard for packet in first)
            if sum(1 for _ in _frames(path, stream, [*first, None], notices.append)) == shown:
                shown += sum(not packet.is_discard for packet in packets)
                return Probed(VideoInfo(shown, _rate(stream)), notices)
    notices.clear()
    times, damage = list[float | None](), ""
    try:
        with _open(path) as (container, stream):
            rate, is_stream = _rate(stream), may_end_anywhere(container)
            every = whole_packets(path, container, stream, notices.append)
            for frame in _frames(path, stream, every, notices.append):
                times.append(frame.time)
    except UnreadableError as error:
        if not times:
            raise
        damage = error.cause
    stamps = np.array(times, float)
    if is_stream and (np.diff(stamps) > JOINT_AHEAD).any():
        notices.append(f"{path}: its clock skips over {JOINT_AHEAD:g} s, which its seconds leave out")
    return Probed(VideoInfo(len(stamps), true_rate(stamps, rate, is_stream)), notices, stamps, damage)


def _prominence(stream: "VideoStream") -> tuple[bool, int]:
    area = stream.cctx.width * stream.cctx.height if stream.cctx else -1
    return bool(stream.disposition & stream.disposition.default) and area >= 0, area


def _rate(stream: "VideoStream") -> float:
    """Without a container, FFmpeg's average is always 25."""
    average = None if stream.container.format.name in RAW_STREAMS else stream.average_rate
    return float(average or stream.guessed_rate or 0)


def _frames(
    path: Path, stream: "VideoStream", packets: Iterable["Packet | None"], note: Note
) -> Iterator["VideoFrame"]:
    """A recording that was cut may begin with packets that give no picture, and end within its last frame."""
    import av

    number, leading, open_end = 0, [], may_end_anywhere(stream.container)
    last_time: int | None = None
    # An empty packet that has a time repeats a frame, and would end the decoder.
    filled = (packet for packet in packets if packet is None or packet.size or packet.pts is None)
    for packet, following in itertools.pairwise(itertools.chain(filled, [None])):
        is_last = open_end and (following is None or not following.size)
        if is_last and packet is not None and packet.size:
            last_time = packet.pts
        if not number and packet is not None and packet.size:
            if not stream.cctx.is_open:
                # With a thread for each frame, an error at a cut would also cost the packets around it.
                stream.cctx.thread_type = "AUTO" if packet.is_keyframe and not open_end else "SLICE"
            leading += [] if packet.is_discard else [packet]
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            if number and not is_last:
                raise
            continue
        for frame in frames:
            if not number and (lost := _lost_before(frame, leading, stream)):
                note(
                    f"{path}: about {lost} frame(s) at its start cannot be decoded, as it was cut from a longer "
                    "recording. Frame 0 is the first that can, as in FFmpeg."
                )
            if frame.is_corrupt:
                if not (is_last and frame.pts == last_time):
                    raise UnreadableError(f"the video is damaged at frame {number}", path)
                note(f"{path}: ends within frame {number}, whose picture the decoder has filled in")
            yield frame
            number += 1


def _lost_before(first: "VideoFrame", packets: list["Packet"], stream: "VideoStream") -> int:
    times = [packet.pts for packet in packets if packet.pts is not None]
    if first.pts is not None and times and stream.time_base:
        return max(0, round(float((first.pts - min(times)) * stream.time_base) * _rate(stream)))
    return next((place for place, packet in enumerate(packets) if packet.is_keyframe), 0)


def _as_shown(frame: "VideoFrame") -> Image.Image:
    """Turned and mirrored by its display matrix, as FFmpeg does."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Image.fromarray(pixels)
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    angle = round(math.degrees(math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1))))
    if 1 < angle % 90 < 89:
        return Image.fromarray(pixels).rotate(-angle, Image.Resampling.BILINEAR)
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return Image.fromarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


@contextlib.contextmanager
def _open(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    if cause := file_problem(path):
        raise UnreadableError(cause, path)
    if find_spec("av") is None:
        raise InputError(f"{path}: reading a video needs PyAV; install the package av")
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=OPTIONS) as container:
            moving = (s for s in container.streams.video if not s.disposition & s.disposition.attached_pic)
            # As FFmpeg chooses. The first may be a preview.
            stream = max(moving, key=_prominence, default=None)
            if stream is None or stream.cctx is None:
                raise UnreadableError("the file holds no video that FFmpeg can decode", path)
            check_pixels(path, stream.cctx.width, stream.cctx.height)
            yield container, stream
    except av.FFmpegError as error:
        raise UnreadableError(
            f"it is not a video, or is truncated or damaged ({error.strerror})", path
        ) from error
