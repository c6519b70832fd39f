"""All formats by name: each one's reader, the options that it takes, and how `auto` knows it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from endoshot.loaders.importers.datasets import chest_xray14, chexpert, cholect, frame_tables, surgtoolloc
from endoshot.loaders.importers.formats import (
    any_table,
    class_folders,
    coco,
    cvat,
    label_studio,
    labelme,
    voc,
    yolo,
)
from endoshot.loaders.importers.reading import Dataset, Request

# The options that only some formats take, as messages name them.
FLAGS, COLUMNS = "--blank, --minus-one or --half", "an option that names columns"
EVERY, TRIPLETS, RATE, ATTRIBUTES, OFFSET = "--every", "--triplets", "--fps", "--attributes", "--video-offset"


class Format(NamedTuple):
    read: Callable[[Request], Dataset]
    options: tuple[str, ...] = ()
    ending: str = ""
    """Of its label files. `auto` knows them by their `stem`, or by a regular expression for their `content`."""
    stem: re.Pattern[str] | None = None
    content: str = ""


FORMATS = {
    "cataracts": Format(
        frame_tables.read_cataracts, (FLAGS, EVERY, RATE), ".csv", frame_tables.CATARACTS_FILE
    ),
    "chexpert": Format(chexpert.read, (FLAGS,), ".csv", content=chexpert.HEADER),
    "cholec80": Format(
        frame_tables.read_cholec80, (FLAGS, EVERY, OFFSET), ".txt", frame_tables.CHOLEC80_FILE
    ),
    "m2cai16-tool": Format(frame_tables.read_cholec80, (FLAGS, EVERY, OFFSET)),
    "cholect45": Format(cholect.read_t45, (FLAGS, EVERY, OFFSET, TRIPLETS), ".txt", cholect.VIDEO_FILE),
    "cholect50": Format(cholect.read_t50, (EVERY, OFFSET, TRIPLETS), ".json", content=r'"triplet"\s*:'),
    "cxr-ml-gzsl": Format(chest_xray14.read_cxr_ml_gzsl, (), ".txt", content=chest_xray14.LIST_LINE),
    "heichole": Format(frame_tables.read_heichole, (FLAGS, EVERY, RATE), ".csv", frame_tables.HEICHOLE_FILE),
    "nih": Format(chest_xray14.read_nih, (), ".csv", content=r"(?i)Finding.?Labels"),
    "surgtoolloc": Format(surgtoolloc.read, (EVERY,), ".csv", content=r"(?i)tools.?present"),
    "table": Format(any_table.read, (FLAGS, EVERY, RATE, COLUMNS, ATTRIBUTES)),
    "folders": Format(class_folders.read),
    "coco": Format(coco.read, (EVERY,), ".json", content=r'"file_name"\s*:'),
    "cvat": Format(cvat.read, (EVERY,), ".xml", content=r"<annotations[\s>]"),
    "endoscapes": Format(coco.read_endoscapes),
    "label-studio": Format(label_studio.read, (ATTRIBUTES,), ".json", content=r'"from_name"\s*:'),
    "labelme": Format(labelme.read, (), ".json", content=r'"shapes"\s*:'),
    "roboflow": Format(any_table.read_roboflow, (FLAGS,), ".csv", any_table.ROBOFLOW_FILE),
    "voc": Format(voc.read, (), ".xml", content=r"<annotation[\s>]"),
    "yolo": Format(yolo.read),
}
