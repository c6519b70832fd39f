"""H.264 with a packet for each field, as endoscopy towers record it. No encoder at hand writes that, so we do."""

import re
from fractions import Fraction


def golomb(value):
    bits = f"{value + 1:b}"
    return "0" * (len(bits) - 1) + bits


def unit(header, bits):
    bits += "1" + "0" * (-(len(bits) + 1) % 8)
    content = int(bits, 2).to_bytes(len(bits) // 8)
    return b"\0\0\0\1" + bytes([header]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", content)


def field(frame, is_bottom):
    """An I slice of one uncompressed macroblock, whose grey tells the frame. The first field is the IDR picture."""
    is_idr = not frame and not is_bottom
    bits = golomb(0) + golomb(7) + golomb(0) + f"{frame:08b}1{is_bottom:d}"
    bits += (golomb(0) + "00" if is_idr else "0") + golomb(0) + golomb(25)
    bits += "0" * (-len(bits) % 8) + f"{30 + 8 * frame:08b}" * 256 + f"{128:08b}" * 128
    return unit(0x65 if is_idr else 0x61, bits)


def save_fields(path, frames, one_time=False):
    """16 x 32 pixels at 25 frames a second. With `one_time`, both fields of a frame have the same timestamp."""
    import av

    sequence = (
        f"{77:08b}{0:08b}{30:08b}"
        + golomb(0)
        + golomb(4)
        + golomb(2)
        + golomb(2)
        + "0"
        + golomb(0) * 2
        + "00100"
    )
    picture = golomb(0) * 2 + "00" + golomb(0) * 3 + "000" + golomb(0) * 3 + "000"
    fields = b"".join(field(frame, is_bottom) for frame in range(frames) for is_bottom in (False, True))
    path.with_suffix(".h264").write_bytes(unit(0x67, sequence) + unit(0x68, picture) + fields)
    with av.open(str(path.with_suffix(".h264"))) as raw, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(raw.streams.video[0])
        for number, packet in enumerate(packet for packet in raw.demux() if packet.size):
            packet.stream, packet.time_base = stream, Fraction(1, 50)
            packet.pts = packet.dts = number - number % 2 if one_time else number
            packet.duration = 1
            container.mux(packet)
    return path
