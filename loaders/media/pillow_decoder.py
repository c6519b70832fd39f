"""The reference decoder. It also has the last word, under either decoder, on what is unreadable."""

import contextlib
import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from endoshot.loaders.common.threads import map_ahead
from endoshot.loaders.media.crop import WHOLE, Crop
from endoshot.loaders.media.repaired_images import repaired
from endoshot.loaders.media.resize import cropped, resize
from endoshot.loaders.media.video import read_pictures
from endoshot.loaders.source import (
    MAX_PIXELS,
    VIDEO_SUFFIXES,
    Source,
    UnreadableError,
    check_pixels,
    file_problem,
)

# Named, because Pillow would otherwise hand a misnamed PostScript file to an interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
MAX_FILE_BYTES = 1 << 30
NO_RANGE = "signed or 32-bit pixels have no fixed range: save 8 or 16 bits"
SAVE_AS_PNG = "save it as PNG, or as an 8-bit TIFF"
UNKNOWN = "it is not an image of a known format, or is truncated"
RARE_TIFF = (
    f"the TIFF is truncated, or has a rare layout such as 14-bit or floating-point colour; {SAVE_AS_PNG}"
)
WHITE_IS_ZERO = 0
EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_file(path: Path) -> None:
    """Raise UnreadableError for what shows without opening an image file."""
    if cause := file_problem(path):
        raise UnreadableError(cause, path)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        raise UnreadableError("it is a video, and no frame number is given", path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableError(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB for an image", path)


@contextlib.contextmanager
def open_image(path: Path, content: BinaryIO) -> Iterator[Image.Image]:
    """Parse the header in `content`. What Pillow raises, here or in the block, becomes UnreadableError."""
    try:
        with Image.open(content, formats=FORMATS) as image:
            check_pixels(path, *image.size)
            if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
                raise UnreadableError(NO_RANGE, path)
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                _check_tiff(path, image)
            yield image
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError:
        content.seek(0)
        cause = RARE_TIFF if content.read(4) in TiffImagePlugin.PREFIXES else UNKNOWN
        raise UnreadableError(cause, path) from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"the image is over the limit of {MAX_PIXELS:,} pixels", path) from None
    except Exception as error:  # on damaged data Pillow's parsers raise nearly every built-in type
        raise UnreadableError(f"the image is truncated or damaged ({error})", path) from error


def read_image(path: Path) -> Image.Image:
    """The whole image, upright, as 8-bit RGB. Alpha is dropped."""
    check_file(path)
    # Read first, so that a failing disk raises OSError and is never recorded as a damaged image.
    content = path.read_bytes()
    try:
        return _as_rgb(path, content)
    except UnreadableError as error:
        if "over the limit" in error.cause or (whole := repaired(content)) is None:
            raise
    return _as_rgb(path, whole)


def tiff_levels(image: Image.Image) -> tuple[int, bool]:
    """The bits of a sample, and whether 0 is white."""
    tags = getattr(image, "tag_v2", {})
    bits = max(tags.get(ExifTags.Base.BitsPerSample, (16,)))
    return bits, tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO


def _as_rgb(path: Path, content: bytes) -> Image.Image:
    with open_image(path, io.BytesIO(content)) as image:
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    bits, is_inverted = tiff_levels(image)
    _load(image)
    image = _upright(image)
    if image.mode.startswith("I"):  # convert() would clip these, and Pillow inverts only up to 8 bits
        top = (1 << bits) - 1
        grey = (np.asarray(image).astype(np.uint32) * 255 + top // 2) // top
        return Image.fromarray((255 - grey if is_inverted else grey).astype(np.uint8)).convert("RGB")
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _load(image: Image.Image) -> None:
    """Pillow maps a plain TIFF that it knows by name, and then scrambles it if its orientation swaps the sides."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        image.load()
        return
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _check_tiff(path: Path, image: TiffImagePlugin.TiffImageFile) -> None:
    """Refuse the layouts for which Pillow gives wrong pixels without a word."""
    if max(image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))) != 1:
        raise UnreadableError(NO_RANGE, path)
    is_planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and tiff_levels(image)[0] > 8 and image.info.get("compression") == "raw":
        raise UnreadableError(
            f"Pillow misreads a 16-bit TIFF with a plane for each colour; {SAVE_AS_PNG}", path
        )


def decode_image(path: Path, size: int, crop: Crop = WHOLE) -> np.ndarray | str:
    """uint8 [size, size, 3], or the cause why the file is unreadable."""
    try:
        return resize(read_image(path), size, crop)
    except UnreadableError as error:
        return error.cause


def decode_images(
    images: Iterable[tuple[int, Path]], size: int, crop: Crop
) -> Iterator[tuple[int, np.ndarray | str]]:
    """`decode_image` for each (index, path), on all cores."""
    return map_ahead(lambda image: (image[0], decode_image(image[1], size, crop)), images)


def read_picture(source: Source, longest: int) -> Image.Image:
    """An image or a video frame to show: RGB, aspect kept, no side over `longest`. Raises InputError."""
    if source.frame is None:
        picture = read_image(source.path)
    else:
        [(_, picture)] = read_pictures(source.path, [source.frame])
    picture = cropped(picture, source.crop)
    picture.thumbnail((longest, longest))
    return picture


def _upright(image: Image.Image) -> Image.Image:
    """ImageOps.exif_transpose also rewrites the metadata, and so fails on valid pixels with odd EXIF."""
    try:
        turn = EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):
        return image
    return image if turn is None else image.transpose(turn)
