"""Synthetic images and videos for the tests of decoding."""

from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from endoshot.loaders.decode import choose_decoder, decode
from endoshot.loaders.source import Source

needs_dali = pytest.mark.skipif(choose_decoder("auto") != "dali", reason="needs DALI")
needs_av = pytest.mark.skipif(find_spec("av") is None, reason="needs PyAV")
DECODERS = ["pillow", pytest.param("dali", marks=needs_dali)]
BITS = 8


def picture(seed=0, width=161, height=103):
    """Coloured blotches, with no symmetry that would hide a flip or a turn."""
    blotches = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def save_pictures(folder, count, suffix=".jpg"):
    folder.mkdir(exist_ok=True)
    sources = [Source(folder / f"{seed}{suffix}") for seed in range(count)]
    for seed, source in enumerate(sources):
        picture(seed, 90 + seed, 60).save(source.path)
    return sources


def decoded(sources, decoder, size=32, gpu=None):
    """(results in the sources' order, notices), having checked that each source came once."""
    notices = []
    results = list(decode(sources, size, decoder, gpu, notices.append))
    assert sorted(index for index, _ in results) == list(range(len(sources)))
    return [result for _, result in sorted(results, key=lambda pair: pair[0])], notices


def difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).mean()


def save_video(
    path,
    frames=40,
    codec="libx264",
    times=None,
    rotation=0,
    sound_seconds=0,
    rate=25,
    b_frames=2,
    **container_options,
):
    """A video with B-frames. Each frame shows its number in binary, above a picture that pans."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    backdrop = np.asarray(picture(1, 128 + frames, 64))
    with av.open(str(path), "w", options=container_options) as container:
        options = {"x264-params": "bframes=3:b-adapt=0:keyint=12:scenecut=0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=rate, options={"bf": str(b_frames), **options})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 128, 64, "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        if sound_seconds:
            sound = container.add_stream("mp2", rate=48_000, layout="mono")
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 48_000 * sound_seconds), np.int16), layout="mono"
            )
            silence.sample_rate, silence.pts = 48_000, 0
            container.mux(sound.encode(silence) + sound.encode())
        for number in range(frames):
            pixels = backdrop[:, number : number + 128].copy()
            pixels[:32] = np.repeat(255 * (number >> np.arange(BITS) & 1), 128 // BITS)[:, None]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def shown_number(frame):
    """The number that `save_video` drew into a frame."""
    frame = np.asarray(frame)
    stripes = frame[len(frame) // 4, :, 0].reshape(BITS, -1).mean(1)
    return int((stripes > 127) @ (1 << np.arange(BITS)))
