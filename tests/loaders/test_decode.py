import os
import struct
import zlib

import numpy as np
import pytest
from pictures import DECODERS, decoded, difference, needs_dali, picture, save_pictures
from PIL import Image, PngImagePlugin

from endoshot.loaders import decode as decode_module
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.threads import map_ahead, thread_count
from endoshot.loaders.decode import choose_decoder, unreadable_reason
from endoshot.loaders.media import dali_decoder
from endoshot.loaders.media.pillow_decoder import read_picture, upright_rgb
from endoshot.loaders.source import Source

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


def save_tiff(path, pixels, tags):
    """160 x 103 in one strip, in layouts that Pillow does not write."""
    tags = {256: 160, 257: 103, 259: 1, 273: 8, 277: 1, 278: 103, 279: len(pixels)} | tags
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    path.write_bytes(
        b"II*\0"
        + struct.pack("<I", 8 + len(pixels))
        + pixels
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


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
    save("profile.png", colour, icc_profile=bytes(3 << 20))
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * (3 << 20), zip=True)
    save("text.png", colour, pnginfo=text)
    for name, options in {
        "plain": {},
        "scans": {"progressive": True},
        "marked": {"restart_marker_rows": 1},
    }.items():
        save(f"endless-{name}.jpg", colour, **options)
        os.truncate(folder / f"endless-{name}.jpg", (folder / f"endless-{name}.jpg").stat().st_size - 2)
    levels = np.asarray(grey.crop((0, 0, 160, 103))).astype(np.uint32)
    twelve = np.packbits((levels * 4095 // 255)[..., None] >> np.arange(11, -1, -1, dtype=np.uint32) & 1 > 0)
    for name, content, bits, photometric in [
        ("12.tif", twelve, 12, 1),
        ("white.tif", ((255 - levels) * 257).astype("<u2"), 16, 0),
    ]:
        save_tiff(folder / name, content.tobytes(), {258: bits, 262: photometric})
        shown[Source(folder / name)] = Image.fromarray(levels.astype(np.uint8)).convert("RGB")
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
            ", ".join(
                str(tmp_path / name)
                for name in ("palette.gif", "lzw.tif", "xmp.jpg", "profile.png", "text.png")
            )
            + " and 5 more"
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


@pytest.mark.parametrize(
    ("options", "marker"),
    [({}, None), ({"progressive": True}, b"\xff\xda"), ({"restart_marker_rows": 1}, b"\xff\xd5")],
)
def test_a_jpeg_that_lacks_more_than_its_end_marker_stays_unreadable(tmp_path, options, marker):
    picture().save(tmp_path / "a.jpg", quality=95, **options)
    content = (tmp_path / "a.jpg").read_bytes()
    for length in (len(content) - 8, content.rindex(marker) if marker else len(content) // 2):
        (tmp_path / "a.jpg").write_bytes(content[:length])
        assert "truncated" in decoded([Source(tmp_path / "a.jpg")], "pillow")[0][0]


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({258: 8, 339: 2}, "no fixed range"),
        ({258: 14}, "a rare layout such as 14-bit"),
        ({258: 16, 262: 2, 277: 3, 284: 2}, "a plane for each colour"),
    ],
)
def test_a_tiff_that_would_be_misread_is_refused_for_its_layout(tmp_path, decoder, tags, cause):
    save_tiff(tmp_path / "a.tif", bytes(160 * 103 * 6), {262: 1} | tags)
    assert cause in decoded([Source(tmp_path / "a.tif")], decoder)[0][0]


@needs_dali
def test_pillow_reads_the_files_that_dali_rejects(tmp_path):
    save_tiff(tmp_path / "a.tif", bytes(160 * 103), {258: 8, 262: 1, 284: 2})
    picture().save(tmp_path / "b.png")
    os.truncate(tmp_path / "b.png", (tmp_path / "b.png").stat().st_size - 12)
    frames, [notice] = decoded([Source(tmp_path / "a.tif"), Source(tmp_path / "b.png")], "dali")
    assert notice.startswith("Pillow") and not any(isinstance(frame, str) for frame in frames)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK"])
def test_an_open_tiff_is_turned_like_its_file(tmp_path, mode):
    picture().convert(mode).save(tmp_path / "a.tif", tiffinfo={274: 6})
    with Image.open(tmp_path / "a.tif") as image:
        right = np.rot90(picture().convert(mode).convert("RGB"), -1)
        assert np.array_equal(upright_rgb(image), right) and image.filename


@needs_dali
def test_dali_never_gets_a_file_whose_header_it_cannot_parse(tmp_path, monkeypatch):
    """Beside other files, such a one can crash the process."""
    sources, run, offered = save_pictures(tmp_path, 3, ".png"), dali_decoder.Pipeline._run, []
    os.truncate(sources[1].path, sources[1].path.stat().st_size // 2)
    monkeypatch.setattr(
        dali_decoder.Pipeline, "_run", lambda own, files: offered.extend(files) or run(own, files)
    )
    assert [isinstance(frame, str) for frame in decoded(sources, "dali")[0]] == [False, True, False]
    assert offered[1:] == [sources[0].path.read_bytes(), sources[2].path.read_bytes()]


@needs_dali
def test_an_orientation_after_a_png_s_pixels_holds_for_dali_too(tmp_path):
    sources = save_pictures(tmp_path, 6, ".png")
    content, chunk = sources[5].path.read_bytes(), b'iTXtXML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>'
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    sources[5].path.write_bytes(content[:-12] + chunk + content[-12:])
    assert np.array_equal(decoded(sources, "dali")[0][5], decoded(sources, "pillow")[0][5])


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
@pytest.mark.parametrize(
    ("words", "lasts"),
    [
        ("CUDA runtime API error cudaErrorIllegalAddress (700)", False),
        ("Can't allocate 6220800 bytes on device 0.", False),
        ("nvImageCodec failure: '#21'", False),
        ("Failed to decode sample #0", True),
    ],
)
def test_a_fault_of_the_device_is_not_blamed_on_a_file(tmp_path, monkeypatch, words, lasts):
    sources, run, struck = save_pictures(tmp_path, 3), dali_decoder.Pipeline._run, []

    def failing(pipeline, files):
        if sources[1].path.read_bytes() in files or (lasts and struck):
            struck.append(files)
            raise RuntimeError(f"Critical error in pipeline:\nencountered:\n\n{words}")
        return run(pipeline, files)

    monkeypatch.setattr(dali_decoder.Pipeline, "_run", failing)
    with pytest.raises(dali_decoder.DeviceFaultError) as fault:
        decoded(sources, "dali")
    assert str(fault.value) == f"DALI failed on its device: {words}"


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
