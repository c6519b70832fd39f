"""Write the frames and classes tables for a dataset as it was published."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from endoshot.engine.cli.declared import call_with
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.importers import Columns, import_dataset
from endoshot.loaders.importers.detect import recognise
from endoshot.loaders.importers.registry import FORMATS
from endoshot.loaders.tables.frames import SPLITS

ROLES = {
    "path": "names an image or a video file",
    "frame": "numbers a video's frames",
    "video": "names the recording or patient",
    "patient": "names the patient, whose videos then stay in one split",
    "split": "holds train, val or test",
    "fold": "names each video's fold, for --folds",
    "keep": "holds 0 in the rows to leave out, and 1 in the others",
    "start": "has the start of an interval of a video: seconds or a clock time, unless its name says frame or ms",
    "end": "has that interval's end",
}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("format", type=str.lower, metavar="FORMAT", help=f"auto, {', '.join(FORMATS)}")
    add("source", type=Path, metavar="SOURCE", help="the dataset's folder, or its label file")
    text = "the table to write; classes.csv goes beside it. Without it, auto only names the format"
    add("--out", type=Path, metavar="FRAMES", help=text)
    add("--images", type=Path, metavar="DIR_OR_VIDEOS", help="where they are (default: in SOURCE)")
    add("--crop", metavar="SIDES", help="what runs cut off each frame, as in 'top=5%% bottom=15%%', or none")
    add("--triplets", action="store_true", help="the classes are CholecT45's or CholecT50's triplets")

    add = parser.add_argument_group("frames of videos").add_argument
    add(
        "--numbering",
        default="auto",
        help="of extracted images: from-0 or from-1 (at 1 fps), frame or frame-from-1 (the video's own frame "
        "numbers); by default it is found from the numbers",
    )
    add("--video-offset", type=int, metavar="K", help="the images of video N take the labels of video N + K")
    add("--video-pattern", metavar="REGEX", help="finds the video in an image's path, or its group 1 does")
    add("--every", type=int, metavar="N", help="keep one in N of the video's own frames")
    add("--fps", type=float, help="of the videos whose frames the labels count, for images at one a second")

    add = parser.add_argument_group("splits").add_argument
    for split in SPLITS:
        add(f"--{split}", nargs="+", default=[], metavar="VIDEO", help="its videos: names, numbers or 1-40")
    add("--resplit", action="store_true", help="draw a split by video although the source has its own")
    add("--keep-split", action="store_true", help="keep the source's split although it tears videos apart")
    text = "draw the frames that name no video one by one; only if no two come from one video or patient"
    add("--independent-frames", action="store_true", help=text)
    add("--seed", type=int, default=0, help="of the drawn split (default: 0)")

    add = parser.add_argument_group("tables").add_argument
    for role, text in ROLES.items():
        add(f"--{role}-column", dest=role, metavar="NAME", help=text)
    add("--list-column", dest="labels", metavar="NAME", help="holds lists of class names")
    names: dict[str, Any] = {"nargs": "+", "default": (), "metavar": "NAME"}
    add("--class-columns", dest="classes", help="of 0 and 1 (default: all the others)", **names)
    add("--attributes", help="those of VIA's or Label Studio's that hold classes, if several do", **names)
    add("--separator", help="between the names of a list (default: any of | , ;)")
    add("--first-frame", type=int, default=0, metavar="0|1", help="the number of a video's first frame")
    for option, cell in (("blank", "a blank cell"), ("minus-one", "-1"), ("half", "0.5")):
        text = f"what {cell} means; skip drops the row"
        add(f"--{option}", type=str.lower, metavar="absent|present|skip", help=text)


def run(arguments: Namespace) -> int:
    from endoshot.engine.check import format_counts, summarise

    options = vars(arguments)
    if arguments.out is None:
        if not arguments.source.exists():
            raise InputError(f"{arguments.source}: no such file or folder")
        if arguments.format != "auto":
            raise InputError("--out is needed")
        print(f"format: {recognise(arguments.source)}")
        return 0
    items = {split: ",".join(options[split]).split(",") for split in SPLITS}
    lists = {split: [item.strip() for item in items[split] if item.strip()] for split in SPLITS}
    columns = Columns(**{field.name: options[field.name] for field in fields(Columns)})
    imported = call_with(import_dataset, options | {"lists": lists, "columns": columns})
    summary = summarise(imported.frames, imported.classes)
    print(*imported.notes, "", format_counts(summary), sep="\n", end="", flush=True)
    for warning in imported.warnings + summary.problems + summary.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0
