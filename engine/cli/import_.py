"""Write the frames and classes tables for a dataset as it was published."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

SPLITS = ("train", "val", "test")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "format",
        type=str.lower,
        metavar="FORMAT",
        help="cholec80, m2cai16-tool, cholect50, voc, yolo, coco, nih or cxr-ml-gzsl",
    )
    add("source", type=Path, metavar="SOURCE", help="the dataset's folder, or its label file")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="FRAMES",
        help="the table to write; classes.csv goes beside it",
    )
    add(
        "--images",
        type=Path,
        metavar="DIR_OR_VIDEOS",
        help="where the images or videos are (default: in SOURCE)",
    )
    add(
        "--numbering",
        default="auto",
        help="of extracted images: from-0 or from-1 (at 1 fps), frame or frame-from-1 (the video's own frame "
        "numbers); by default it is found from the numbers",
    )
    add("--video-offset", type=int, metavar="K", help="the images of video N take the labels of video N + K")
    add(
        "--video-pattern", metavar="REGEX", help="finds the video in an image's path; its first group, if any"
    )
    for split in SPLITS:
        add(
            f"--{split}",
            nargs="+",
            default=[],
            metavar="VIDEO",
            help=f"{split} videos: names, numbers or 1-40",
        )
    add("--resplit", action="store_true", help="draw a split by video although the source has its own")
    add("--seed", type=int, default=0, help="of the drawn split (default: 0)")


def run(arguments: Namespace) -> int:
    from endoshot.engine.check import format_counts, summarise
    from endoshot.loaders.importers import import_dataset

    lists = {
        split: [
            item.strip() for text in getattr(arguments, split) for item in text.split(",") if item.strip()
        ]
        for split in SPLITS
    }
    imported = import_dataset(
        arguments.format,
        arguments.source,
        arguments.out,
        arguments.images,
        numbering=arguments.numbering,
        video_offset=arguments.video_offset,
        video_pattern=arguments.video_pattern,
        lists=lists,
        resplit=arguments.resplit,
        seed=arguments.seed,
    )
    summary = summarise(imported.frames, imported.classes)
    print(*imported.notes, "", format_counts(summary), sep="\n", end="", flush=True)
    for warning in imported.warnings + summary.problems + summary.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0
