"""The commands that use a model: `predict`, `evaluate`, `explain` and `export`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import endoshot
from endoshot.engine.cli.declared import add_declared, read_declared
from endoshot.engine.cli.training import show_results
from endoshot.engine.settings import Options
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.common.outputs import is_stream
from endoshot.loaders.tables.classes import class_key
from endoshot.loaders.tables.csv_io import check_table_name
from endoshot.loaders.tables.frames import SPLITS

if TYPE_CHECKING:
    from endoshot.engine.inference.model import Model

COMPUTING = ("device", "backend", "precision", "threads", "crop")
READING = ("decoder", "root", "skip_unreadable")
CONTEXT: dict[str, Any] = {
    "choices": ("none", "video"),
    "help": "video: mix in the scores of neighbours in time and appearance (default: as the run did)",
}


def configure_predict(parser: ArgumentParser) -> None:
    _add_model(parser, (*COMPUTING, *READING))
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="images, folders, videos or frames tables")
    add("--out", type=Path, default="/dev/stdout", metavar="SCORES", help="default: standard output")
    add("--context", **CONTEXT)
    add("--every", type=int, default=1, metavar="N", help="score every Nth frame of a video")
    add("--spread", type=Path, metavar="FILE", help="also write the deviation over replicates")
    add("--decisions", type=Path, metavar="FILE", help="also write which classes are present, as 0 and 1")
    add("--segments", type=Path, metavar="FILE", help="also write from when to when they are, in seconds")
    add("--timeline", type=Path, metavar="PICTURE", help="also draw that for each video")


def predict(args: Namespace) -> int:
    """Score images, videos or a frames table with a run or a pretrained model."""
    from endoshot.engine.inference.sources import video_rows

    model = _load(args)
    inputs = model.gather(args.inputs, args.every)
    tables = list(filter(None, (args.out, args.spread, args.decisions, args.segments)))
    for table in tables:
        check_table_name(table)
    written = [*tables, args.timeline] if args.timeline else tables
    model.in_use.with_inputs(inputs).check(*written)
    if args.spread and (args.replicate is not None or not model.origin.parts):
        raise InputError(
            "--spread is over a run's replicates, so it needs a run, and cannot go with --replicate"
        )
    has_video = bool(video_rows(inputs.sources))
    if args.segments and not has_video:
        raise InputError("--segments needs a video, as images have no time; --decisions takes images")
    if args.timeline:
        from endoshot.engine.inference.pictures.timeline import check_timeline

        check_timeline(args.timeline, inputs.sources, len(model.names))
    if args.decisions or args.segments:
        model.require_thresholds()

    decide = bool(args.decisions or args.segments or args.timeline or args.threshold or args.examples)
    prediction = model.predict(inputs, context=args.context, decide=decide)
    prediction.write(args.out)
    if args.spread:
        prediction.write(args.spread, spread=True)
    if args.decisions:
        prediction.write_decisions(args.decisions)
    if args.segments:
        prediction.write_segments(args.segments)
    if args.timeline:
        prediction.draw_timeline(args.timeline)
    lines = [f"Wrote the scores of {len(prediction.sources):,} frame(s) to {args.out}"]
    if decide and model.chosen_thresholds:
        lines += _threshold_table(model, prediction.minutes() if has_video else {})
    _say(lines, *written)
    return 0


def configure_evaluate(parser: ArgumentParser) -> None:
    _add_model(parser, (*COMPUTING, *READING))
    add = parser.add_argument
    add("frames", type=Path, metavar="FRAMES", help="a frames table with labels; it needs no split")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results and the report")
    add("--rename", action="append", default=[], metavar="THEIRS=OURS", help="count a label as our class")
    add("--split", type=str.lower, choices=SPLITS, help="take only these rows (default: all)")
    add("--context", **CONTEXT)


def evaluate(args: Namespace) -> int:
    """Test a run or a pretrained model on another site's frames, and write the report."""
    rename, model = _pairs(args.rename, "--rename", "THEIRS=OURS"), _load(args)
    how = {"split": args.split, "context": args.context, "command": args.command}
    return show_results(model.evaluate(args.frames, args.out, rename=rename, **how))


def configure_explain(parser: ArgumentParser) -> None:
    _add_model(parser, COMPUTING)
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE_OR_VIDEO")
    add("--out", type=Path, required=True, metavar="PICTURE", help="the PNG, PDF or SVG to write")
    add("--class", action="append", default=[], dest="names", metavar="NAME", help="default: every class")
    add("--frame", type=int, metavar="N", help="the video's frame, counted from 0")


def explain(args: Namespace) -> int:
    """Draw heat maps of the parts of a frame that its scores rest on."""
    from endoshot.engine.inference.pictures.timeline import check_picture

    model = _load(args)
    check_picture(args.out)
    inputs = model.gather(args.image)
    model.in_use.with_inputs(inputs).check(args.out)
    model.explain(inputs, *args.names, frame=args.frame).save(args.out)
    _say([f"Wrote {args.out}"], args.out)
    return 0


def configure_export(parser: ArgumentParser) -> None:
    _add_model(parser, ("threads",))
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="a .onnx or .safetensors file")


def export(args: Namespace) -> int:
    """Write the whole model as ONNX, or one replicate as safetensors for plain torch.

    Without --replicate, a safetensors file holds the best on the validation frames.
    """
    variant, replicate = endoshot.export(args.model, args.out, **_choices(args))
    line = f"Wrote {variant if replicate is None else f'replicate {replicate} of {variant}'} to {args.out}"
    if args.out.suffix.lower() != ".onnx":
        line += ". It holds one replicate, whose scores differ from the mean that predict and ONNX give."
    _say([line], args.out)
    return 0


def _add_model(parser: ArgumentParser, options: tuple[str, ...]) -> None:
    add = parser.add_argument
    add("model", metavar="RUN_OR_MODEL", help="a run folder, or a hub name or folder with a text tower")
    add("--classes", type=Path, help="a classes table, which may add classes; it needs only `name`")
    add("--examples", type=Path, metavar="FRAMES", help="a few labelled frames that add or sharpen classes")
    add("--threshold", action="append", default=[], metavar="NAME=VALUE", help="set a class's threshold")
    add("--variant", metavar="NAME", help="default: the only one, or else phrases-zscore")
    add("--replicate", type=int, metavar="I", help="default: the mean over all that have finished")
    add("--encoder", help="for added classes, if the run's encoder has moved or was a file of vectors")
    add("--backbone", metavar="DIR", help="the run's pretrained model, if its folder has moved")
    add("--head", metavar="MODULE:NAME", help="the run's own head, if it has moved")
    add_declared(parser, Options(), options)


def _load(args: Namespace) -> "Model":
    return endoshot.load(args.model, lazy=True, **_choices(args))


def _choices(args: Namespace) -> dict[str, Any]:
    """The keywords of `endoshot.load`."""
    thresholds = {}
    for name, text in _pairs(args.threshold, "--threshold", "NAME=VALUE").items():
        try:
            thresholds[name] = float(text)
        except ValueError:
            raise InputError(f"--threshold {name}={text}: the value must be a number such as 0.25") from None
    named = ("classes", "examples", "variant", "replicate", "encoder", "backbone", "head")
    choices = {key: getattr(args, key) for key in named}
    return choices | {"thresholds": thresholds or None, "options": read_declared(args, Options)}


def _pairs(texts: list[str], option: str, form: str) -> dict[str, str]:
    """By class name, of which two spellings must not get two values."""
    pairs, by_key = dict[str, str](), dict[str, str]()
    for text in texts:
        left, _, right = map(str.strip, text.rpartition("="))
        if not left or not right or by_key.setdefault(class_key(left), right) != right:
            raise InputError(f"{option} {text}: give it as {form}, and once for each name")
        pairs[left] = right
    return pairs


def _threshold_table(model: "Model", minutes: dict[str, float]) -> list[str]:
    rows = [["class", "threshold", "from", "minutes" if minutes else ""]]
    for name, (value, origin, doubt) in model.chosen_thresholds.items():
        source = f"{origin} (doubtful)" if doubt else origin
        rows.append([name, f"{value:.4f}", source, f"{minutes[name]:.2f}" if minutes else ""])
    if undecided := [name for name in model.names if name not in model.chosen_thresholds]:
        log.warning(f"Not decided, as they have no threshold: {listed(undecided)}")
    return aligned(rows, left=(0, 2))


def _say(lines: list[str], *outputs: Path) -> None:
    """On standard output, unless an output may be that."""
    print("\n".join(lines), file=sys.stderr if any(map(is_stream, outputs)) else sys.stdout)
