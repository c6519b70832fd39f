import os
import struct
import zlib

import numpy as np
import pytest
from pictures import DECODERS, decoded, difference, needs_dali, picture, save_pictures
from PIL import Image

from endoshot.loaders import dali_decoder
from endoshot.loaders import decode as decode_module
from endoshot.loaders.decode import choose_decoder, unreadable_reason
from endoshot.loaders.errors import InputError
from endoshot.loaders.pillow_decoder import read_picture
from endoshot.loaders.source import Source
from endoshot.loaders.threads import map_ahead, thread_count

# Where each EXIF orientation puts the rows and columns of an upright picture, from the standard.
AS_STORED = {
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def as_people_save_them(folder):
    """Each source, with the picture that it shows."""
    shown = {}

    def save(name, image, shows=None, **options):
        image.save(folder / name, quality=98, **options) if "jpg" in name else image.save(
            folder / name, **options
        )
        shown[Source(folder / name)] = (shows or image).convert("RGB")

    colour = picture()
    grey = colour.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for suffix in ("jpg", "png", "bmp", "tif"):
        save(f"colour.{suffix}", colour)
        save(f"grey.{suffix}", grey)
    save("lossless.webp", colour, lossless=True)
    save("palette.png", colour.convert("P"), transparency=3)
    save("palette.gif", colour.convert("P"))
    save("alpha.png", Image.merge("RGBA", (*colour.split(), grey)), colour)
    save("cmyk.jpg", colour.convert("CMYK"), colour)
    save("lzw.tif", colour, compression="tiff_lzw")
    save("deep.png", deep, grey)
    save("deep.tif", deep, grey)
    save("progressive.jpg", colour, progressive=True)
    save("misnamed.jpg", colour, format="PNG")
    save("odd-exif.jpg", colour, exif=b"Exif\0\0nonsense")
    save("odd-exif.png", colour, exif=b"Exif\0\0nonsense")
    save("größer als üblich.png", picture(1, 1920, 1080))
    save("small.png", picture(2, 20, 11))
    for orientation, store in AS_STORED.items():
        exif = Image.Exif()
        exif[274] = orientation
        stored = Image.fromarray(store(np.asarray(colour)))
        for suffix in ("jpg", "png", "tif"):
            save(f"turned-{orientation}.{suffix}", stored, colour, exif=exif)
    save("xmp.jpg", colour.rotate(180), colour, xmp=b'<x tiff:Orientation="3"/>')
    save("padded.jpg", colour)
    with (folder / "padded.jpg").open("ab") as file:
        file.write(bytes(100))
    return shown


def save_huge_png(path, side):
    """A small file whose header promises side x side pixels."""
    picture().save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize("decoder", DECODERS)
def test_images_as_people_save_them_give_the_picture_they_show(tmp_path, decoder):
    shown = as_people_save_them(tmp_path)
    frames, _ = decoded(list(shown), decoder)
    for (source, image), frame in zip(shown.items(), frames, strict=True):
        assert frame.shape == (32, 32, 3) and frame.dtype == np.uint8
        allowed = 1.5 if source.path.suffix == ".jpg" else 0.5 if decoder == "dali" else 0
        assert difference(frame, image.resize((32, 32), Image.Resampling.BILINEAR)) <= allowed, source
        assert unreadable_reason(source) is None


@needs_dali
@pytest.mark.parametrize("gpu", [None, pytest.param(0, marks=pytest.mark.gpu)])
def test_dali_agrees_with_pillow_whatever_shares_the_batch(tmp_path, gpu):
    sources = list(as_people_save_them(tmp_path))
    frames, notices = decoded(sources, "dali", gpu=gpu)
    for source, frame, reference in zip(sources, frames, decoded(sources, "pillow")[0], strict=True):
        assert difference(frame, reference) <= (0.5 if gpu is None else dali_decoder.TOLERANCE), source
    assert np.array_equal(decoded(sources[::-1], "dali", gpu=gpu)[0][::-1], frames)
    for index in range(0, len(sources), 5):
        assert np.array_equal(decoded([sources[index]], "dali", gpu=gpu)[0][0], frames[index])
    if gpu is None:
        assert [notice.split(": ")[1] for notice in notices] == [
            ", ".join(str(tmp_path / name) for name in ("palette.gif", "lzw.tif", "xmp.jpg"))
        ]


@needs_dali
@pytest.mark.parametrize("size", [8, 96, 224])
def test_dali_agrees_with_pillow_on_real_frames(real_data, size):
    paths = [*sorted((real_data / "m2cai16/JPEGImages").iterdir())[::200], *(real_data / "hd").iterdir()]
    sources = [Source(path) for path in paths]
    frames, notices = decoded(sources, "dali", size)
    assert not notices
    for frame, reference in zip(frames, decoded(sources, "pillow", size)[0], strict=True):
        assert difference(frame[1:-1, 1:-1], reference[1:-1, 1:-1]) <= 0.5


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("decoder", DECODERS)
def test_unreadable_files_get_a_cause_and_the_others_their_pixels(tmp_path, decoder):
    good = save_pictures(tmp_path, 3)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("Not found")
    (tmp_path / "film.mp4").write_text("film")
    (tmp_path / "folder.jpg").mkdir()
    os.mkfifo(tmp_path / "pipe.jpg")
    picture().convert("F").save(tmp_path / "float.tif")
    causes = {
        "missing.jpg": "missing",
        "empty.jpg": "empty",
        "text.jpg": "not an image",
        "float.tif": "range",
    }
    causes |= {"film.mp4": "no frame number", "folder.jpg": "not a file", "pipe.jpg": "not a file"}
    for side in (8193, 10_000, 60_000):
        save_huge_png(tmp_path / f"{side}.png", side)
        causes[f"{side}.png"] = "over the limit"
    for name, cause in causes.items():
        assert cause in unreadable_reason(Source(tmp_path / name))
    for suffix in ("jpg", "png", "bmp", "tif", "webp"):
        picture().save(tmp_path / f"whole.{suffix}")
        content = (tmp_path / f"whole.{suffix}").read_bytes()
        for length in (len(content) // 2, len(content) - 40):
            (tmp_path / f"{length}.{suffix}").write_bytes(content[:length])
            causes[f"{length}.{suffix}"] = "truncated"

    results, notices = decoded([good[0], *(Source(tmp_path / name) for name in causes), *good[1:]], decoder)
    for (name, cause), result in zip(causes.items(), results[1:-2], strict=True):
        assert isinstance(result, str) and cause in result, name
    assert np.array_equal([results[0], *results[-2:]], decoded(good, decoder)[0])
    assert not notices


@needs_dali
def test_pillow_takes_over_a_file_that_ends_the_pipeline(tmp_path):
    sources = save_pictures(tmp_path, 6, ".png")
    whole, _ = decoded(sources, "dali")
    sources[4].path.write_bytes(sources[4].path.read_bytes()[:-12])  # every pixel, but no end chunk
    frames, [notice] = decoded(sources, "dali")
    assert notice.startswith("Pillow") and notice.endswith(f": {sources[4].path}")
    whole[4] = decoded(sources, "pillow")[0][4]
    assert np.array_equal(frames, whole)


@needs_dali
def test_a_dali_that_gives_other_pixels_stops_the_run(tmp_path, monkeypatch):
    run = dali_decoder.Pipeline._run
    monkeypatch.setattr(dali_decoder.Pipeline, "_run", lambda *arguments: run(*arguments)[..., ::-1])
    with pytest.raises(InputError, match=r"0\.jpg: DALI's pixels differ.*--decoder pillow"):
        decoded(save_pictures(tmp_path, 2), "dali")


@needs_dali
def test_a_dali_that_cannot_start_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="--decoder pillow"):
        decoded(save_pictures(tmp_path, 1), "dali", gpu=999)


@needs_dali
def test_the_gpu_pipeline_has_the_cpu_one_s_operators_on_the_device():
    def operators(gpu):
        [node] = dali_decoder.define_pipeline(32, gpu)._graph_out
        resize = node.source
        return [(step._op.schema.Name(), step._op.device) for step in (resize.inputs[0].source, resize)]

    names, devices = zip(*operators(None), strict=True)
    assert devices == ("cpu", "cpu")
    assert operators(0) == list(zip(names, ("mixed", "gpu"), strict=True))


def test_the_choice_of_decoder_without_dali(monkeypatch):
    assert choose_decoder("pillow") == "pillow"
    monkeypatch.setattr(decode_module, "find_spec", lambda name: None)
    assert choose_decoder("auto") == "pillow"
    with pytest.raises(InputError, match="--decoder pillow"):
        choose_decoder("dali")
    with pytest.raises(InputError, match="choose auto"):
        choose_decoder("opencv")


def test_a_picture_to_show_keeps_its_aspect(tmp_path):
    picture(0, 200, 100).save(tmp_path / "wide.png")
    assert read_picture(Source(tmp_path / "wide.png"), 50).size == (50, 25)
    with pytest.raises(InputError, match=r"gone\.png: the file is missing"):
        read_picture(Source(tmp_path / "gone.png"), 50)


def test_threads_run_only_a_little_ahead_of_their_reader():
    items = iter(range(10_000))
    results = map_ahead(str, items)
    assert [next(results), next(results)] == ["0", "1"]
    results.close()
    assert next(items) <= 2 * thread_count() + 2
