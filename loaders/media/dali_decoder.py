"""Decode and resize with DALI: on the GPU if one is given, and otherwise with its CPU operators."""

import gc
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import Note
from endoshot.loaders.common.threads import map_ahead, thread_count
from endoshot.loaders.media import pillow_decoder
from endoshot.loaders.media.crop import WHOLE, Crop
from endoshot.loaders.media.pillow_decoder import check_file, decode_image, open_image, tiff_levels
from endoshot.loaders.media.repaired_images import has_jpeg_end
from endoshot.loaders.source import MAX_PIXELS, Pixels, UnreadableError

BATCH = 32
COMPARED_FRAMES = 4
TOLERANCE = 1.5  # mean absolute difference from Pillow inside a frame's outermost pixels, of 255
NAMED_FILES = 5
ROUND_UP = 5e-7  # so that in float32 too, an edge halfway between pixels goes where `Crop.box` puts it
LONGEST_CAUSE = 300
XMP_TURN = re.compile(rb'tiff:Orientation(="|>)[2-8]')
RAW_EXIF, LATE_TEXT_BYTES = "Raw profile type exif", 1 << 17
TIFF_MODES = ("L", "P", "RGB", "I;16")
WAY_OUT = "Use --decoder pillow."
# DALI raises RuntimeError for everything. The numbers are nvImageCodec's for a failed allocation, launch or CUDA call.
DEVICE_FAULT = re.compile(
    r"CUDA (runtime API error|driver API error|error|out of memory)|Can't allocate \d+ bytes"
    r"|nvImageCodec failure: '#(5|6|7|15|16|20|21)'"
)
Take = Callable[[Any], Sequence[Pixels]]
"""Copies the frames out of a batch of DALI's, whose memory is used again."""


class DaliStartError(InputError):
    """DALI cannot decode even a plain JPEG here. `cause` is its own error, on one line."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class DeviceFaultError(OSError):
    """The device has failed under DALI, which is no file's fault."""


class Encoded(NamedTuple):
    """A file on its way to DALI, or, without content, one that is left to Pillow."""

    row: int
    path: Path
    content: bytes | None
    pixels: int


def decode_images(
    images: Iterable[tuple[int, Path]], size: int, gpu: int | None, note: Note, crop: Crop, take: Take | None
) -> Iterator[tuple[int, Pixels | str]]:
    """Yield (index, its frame or the cause why it is unreadable) for each (index, path)."""
    compared, by_pillow = 0, []
    with closing(Pipeline(size, gpu, crop, take)) as pipeline:
        for batch in _batches(map_ahead(_read, images, ahead=BATCH)):
            offered = {file.row: file.content for file in batch if file.content and _parses(file.content)}
            frames = dict(zip(offered, pipeline.decode(list(offered.values())), strict=True))
            left = {}
            for file in batch:
                frame = frames.get(file.row)
                if frame is None or 0 in frame.shape:  # the crop may leave nothing of a tiny picture
                    left[file.row] = file.path
                    continue
                if compared < COMPARED_FRAMES:
                    _compare(file.path, frame, size, crop)
                    compared += 1
                yield file.row, frame
            for row, result in pillow_decoder.decode_images(left.items(), size, crop):
                if not isinstance(result, str):
                    by_pillow.append(left[row])
                yield row, result
    if by_pillow:
        note(f"Pillow decoded the files that DALI does not read reliably: {listed(by_pillow, NAMED_FILES)}")


def define_pipeline(size: int, gpu: int | None, crop: Crop = WHOLE) -> Any:
    """The one DALI pipeline, not yet built. Its input `encoded` takes a batch of whole files."""
    from nvidia import dali

    pipeline = dali.Pipeline(
        batch_size=BATCH, num_threads=thread_count(), device_id=gpu, prefetch_queue_depth=1
    )
    with pipeline:
        encoded = dali.fn.external_source(name="encoded", dtype=dali.types.UINT8, ndim=1)
        images = dali.fn.decoders.image(
            encoded,
            device="cpu" if gpu is None else "mixed",
            output_type=dali.types.RGB,
            # The hardware decoder takes a share of each batch and rounds in its own way, so with it a
            # frame's pixels would depend on its neighbours.
            hw_decoder_load=0.0,
            jpeg_fancy_upsampling=True,  # as libjpeg does for Pillow
        )
        if crop:
            edges = [edge / 100 + ROUND_UP for edge in crop.edges]
            images = dali.fn.slice(images, rel_start=edges[:2], rel_end=edges[2:], axis_names="WH")
        pipeline.set_outputs(
            dali.fn.resize(images, size=[size, size], interp_type=dali.types.INTERP_LINEAR, antialias=True)
        )
    return pipeline


class Pipeline:
    """DALI's pipeline, built again whenever a file ends it."""

    def __init__(self, size: int, gpu: int | None, crop: Crop = WHOLE, take: Take | None = None) -> None:
        self.size, self.gpu, self.crop, self.take = size, gpu, crop, take
        self.built: Any = None
        # A DALI that decodes nothing must stop the run, and not pass for one that rejects every file.
        try:
            self._run([_plain_jpeg()])
        except (ImportError, OSError, RuntimeError) as error:
            with suppress(ImportError, OSError, RuntimeError):
                self.close()
            message = f"DALI does not work on this machine. {WAY_OUT}\n{error}"
            raise DaliStartError(message, _cause(error)) from error

    def close(self) -> None:
        """DALI keeps freed GPU memory in a pool of its own, where torch cannot use it."""
        self.built = None
        if self.gpu is not None:
            from nvidia.dali import backend

            gc.collect()  # a pipeline and its operators refer to each other
            with suppress(RuntimeError):  # on a failed device it would hide the first error
                backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]  # DALI imports it with a star

    def decode(self, files: Sequence[bytes]) -> list[Pixels | None]:
        """A frame for each file, or None where DALI rejects it. Halving a failed batch finds the file."""
        if not files:
            return []
        try:
            return list(self._run(files))
        except (RuntimeError, ValueError, MemoryError) as error:
            self.built = None
            if len(files) == 1:
                if isinstance(error, MemoryError) or DEVICE_FAULT.search(str(error)) or not self._works():
                    raise DeviceFaultError(f"DALI failed on its device: {_cause(error)}") from error
                return [None]
        half = len(files) // 2
        return self.decode(files[:half]) + self.decode(files[half:])

    def _works(self) -> bool:
        """After most faults of a GPU, nothing more runs on it in this process."""
        try:
            self._run([_plain_jpeg()])
        except (RuntimeError, MemoryError):
            return False
        return True

    def _run(self, files: Sequence[bytes]) -> Sequence[Pixels] | np.ndarray:
        if self.built is None:
            self.built = define_pipeline(self.size, self.gpu, self.crop)
            self.built.build()
        (frames,) = self.built.run(encoded=[np.frombuffer(file, np.uint8) for file in files])
        return self.take(frames) if self.take else np.array(frames.as_cpu().as_array())


def _parses(content: bytes) -> bool:
    """If DALI's parser rejects one file of a batch, as it does a cut PNG, its other threads can crash the process."""
    from nvidia import nvimgcodec

    try:
        return bool(nvimgcodec.CodeStream(content).width)
    except RuntimeError:
        return False


def _plain_jpeg() -> bytes:
    Image.new("RGB", (64, 64)).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def _cause(error: Exception) -> str:
    """On one line. DALI gives the cause last, after a traceback."""
    return " ".join(str(error).rpartition("encountered:")[2].split())[:LONGEST_CAUSE]


def _read(image: tuple[int, Path]) -> Encoded:
    row, path = image
    try:
        check_file(path)
        content = path.read_bytes()
        with open_image(path, io.BytesIO(content)) as header:
            if _suits_dali(header, content):
                return Encoded(row, path, content, header.width * header.height)
    except UnreadableError:
        pass  # Pillow meets the same fault, and words it the same way under both decoders
    return Encoded(row, path, None, 0)


def _suits_dali(header: Image.Image, content: bytes) -> bool:
    """Whether DALI will either reject the file or give Pillow's pixels."""
    # A PNG's texts may follow its pixels, which are too long to search.
    late = content[-LATE_TEXT_BYTES:] if header.format == "PNG" else b""
    if (
        XMP_TURN.search(header.info.get("xmp") or late)
        or RAW_EXIF in header.info
        or RAW_EXIF.encode() in late
    ):
        return False  # only Pillow looks for an orientation there
    match header.format:
        case "JPEG" | "MPO":  # an end marker after the last scan, as a decoder may fill in what is missing
            return has_jpeg_end(content)
        case "BMP":  # DALI accepts one that is a little shorter than its header says
            return 0 < int.from_bytes(content[2:6], "little") <= len(content)
        case "TIFF":  # DALI accepts damaged compressed strips, and converts Lab colours in another way
            is_plain = tiff_levels(header) in ((8, False), (16, False))
            return is_plain and header.info.get("compression") == "raw" and header.mode in TIFF_MODES
    return header.format in ("PNG", "WEBP")


def _batches(files: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    """Batches are cut short by their pixels too, which bounds the memory for frames at full size."""
    batch: list[Encoded] = []
    for file in files:
        batch.append(file)
        if len(batch) == BATCH or sum(file.pixels for file in batch) >= MAX_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch


def _compare(path: Path, frame: Pixels, size: int, crop: Crop) -> None:
    frame = frame if isinstance(frame, np.ndarray) else frame.cpu().numpy()
    reference = decode_image(path, size, crop)
    if isinstance(reference, str):
        raise InputError(f"{path}: DALI decodes it, but for Pillow {reference}. {WAY_OUT}")
    # Past the edge DALI repeats pixels where Pillow drops them, which would dominate a small frame.
    inner = slice(1, -1)
    difference = np.abs(frame.astype(np.int16) - reference)[inner, inner].mean() if size > 2 else 0
    if difference > TOLERANCE:
        raise InputError(
            f"{path}: DALI's pixels differ from Pillow's by {difference:.1f} of 255 on average, "
            f"where {TOLERANCE} is allowed. {WAY_OUT}"
        )
