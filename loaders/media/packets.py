"""A video's packets, refused from the point where some are lost."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from endoshot.loaders.common.log import Note
from endoshot.loaders.source import UnreadableError

if TYPE_CHECKING:
    from av import Packet
    from av.container import Container, InputContainer
    from av.video.stream import VideoStream

SLACK_SECONDS = 0.5  # between a whole file's last packet and the duration that its header states
RAW_STREAMS = ("mpegvideo", "h264", "hevc")
STREAMS = ("mpegts", "mpeg", *RAW_STREAMS)
WATCHED_PACKETS = 4
AVI_CHUNK_HEADER = 8
MATROSKA_BLOCK_HEADER = 128  # more than the bytes between two packets of a whole file, a new cluster included


def whole_packets(
    path: Path, container: "InputContainer", stream: "VideoStream", note: Note
) -> Iterator["Packet"]:
    """The stream's packets, ending with the empty one that flushes the decoder.

    FFmpeg steps over a broken stretch in silence, and ends a truncated file as it ends a whole one. So the
    packets are held against what the container says of them.
    """
    damaged = UnreadableError("the video is truncated or damaged", path)
    if "matroska" in container.format.name:
        packets = _matroska_packets(container, stream, damaged)
    elif may_end_anywhere(container):
        yield from _streamed_packets(path, container, stream, damaged, note)
        return
    else:
        packets = _indexed_packets(container, stream, path.stat().st_size, damaged)
    for packet in packets:
        if packet.is_corrupt:
            raise damaged
        yield packet


def may_end_anywhere(container: "Container") -> bool:
    """MPEG's streams are made to be cut and joined at any byte, and promise no length."""
    return container.format.name in STREAMS


def _streamed_packets(
    path: Path, container: "InputContainer", stream: "VideoStream", damaged: UnreadableError, note: Note
) -> Iterator["Packet"]:
    """FFmpeg marks a packet at a joint as it does one at a loss.

    A gap in time then shows a loss, unless a key frame follows it, as after a pause in the recording.
    """
    expected, watched, rate = None, 0, stream.average_rate or stream.guessed_rate
    places = defaultdict(list)  # in the file, by track
    for packet in container.demux(container.streams.video):
        if packet.pos is not None:
            places[packet.stream_index].append(packet.pos)
        if packet.stream_index != stream.index:
            continue
        watched = WATCHED_PACKETS if packet.is_corrupt else watched - 1
        if packet.dts is not None and packet.time_base and rate:
            length = packet.duration or 1 / (rate * packet.time_base)
            if watched > 0 and expected is not None and packet.dts > expected + length / 2:
                if not packet.is_keyframe:
                    raise damaged
                note(
                    f"{path}: its clock jumps by {float((packet.dts - expected) * packet.time_base):.2f} s at a "
                    "joint. Frames are counted on; if some were lost there, later labels are shifted."
                )
            expected = packet.dts + length
        yield packet
    if places and max(map(min, places.values())) > min(map(max, places.values())):
        raise UnreadableError("it joins recordings with different video tracks; give them as two files", path)


def _indexed_packets(
    container: "InputContainer", stream: "VideoStream", file_size: int, damaged: UnreadableError
) -> Iterator["Packet"]:
    index = stream.index_entries
    cut = len(index) > 0 and index[-1].pos + index[-1].size > file_size
    # MP4 is read through its index, so nothing is stepped over. AVI is read from front to back.
    listed = len(index) if container.format.name == "avi" else 0
    for number, packet in enumerate(container.demux(stream)):
        if cut and not packet.size:
            raise damaged
        if number < listed and (packet.pos or file_size) > index[number].pos + AVI_CHUNK_HEADER:
            raise damaged
        yield packet


def _matroska_packets(
    container: "InputContainer", stream: "VideoStream", damaged: UnreadableError
) -> Iterator["Packet"]:
    """Matroska lists no frames. A loss shows as a gap in bytes and in time; a varying rate has only one."""
    promised = (container.duration or 0) / 1e6 - SLACK_SECONDS
    reached = video_reached = 0.0
    position = None
    stepped = False
    for packet in container.demux():  # every stream, since the sound lies between the frames
        is_video = packet.stream_index == stream.index
        if packet.size and packet.pos is not None:
            stepped |= position is not None and packet.pos > position + MATROSKA_BLOCK_HEADER
            position = max(packet.pos, position or 0) + packet.size
        if packet.size and packet.pts is not None and packet.time_base:
            start = float(packet.pts * packet.time_base)
            length = float((packet.duration or 0) * packet.time_base)
            reached = max(reached, start + length)
            if is_video:
                if stepped and length and start > video_reached + length / 2 and video_reached:
                    raise damaged
                stepped, video_reached = False, max(video_reached, start + length)
        elif is_video and not packet.size and reached < promised:
            raise damaged
        if is_video:
            yield packet
