"""The commands that use a model: `predict`, `evaluate`, `explain` and `export`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import endoshot
from endoshot.engine.cli.declared import add_declared, read_declared
from endoshot.engine.settings import Options
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.common.outputs import check_writable, is_stream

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


def predict(arguments: Namespace) -> int:
    """Score images, videos or a frames table with a run or a pretrained model."""
    from endoshot.engine.inference.sources import video_rows

    a, model = arguments, endoshot.load(arguments.model, lazy=True, **_choices(arguments))
    inputs = model.gather(a.inputs, a.every)
    written = list(filter(None, (a.out, a.spread, a.decisions, a.segments, a.timeline)))
    _check_outputs(a, written, *a.inputs, *dict.fromkeys(source.path for source in inputs.sources))
    if a.spread and (a.replicate is not None or not model.origin.parts):
        raise InputError(
            "--spread is over a run's replicates, so it needs a run, and cannot go with --replicate"
        )
    has_video = bool(video_rows(inputs.sources))
    if a.segments and not has_video:
        raise InputError("--segments needs a video, as images have no time; --decisions takes images")
    if a.timeline:
        from endoshot.engine.inference.pictures.timeline import check_timeline

        check_timeline(a.timeline, inputs.sources, len(model.names))
    if a.decisions or a.segments:
        model.require_thresholds()

    decide = bool(a.decisions or a.segments or a.timeline or a.threshold or a.examples)
    prediction = model.predict(inputs, context=a.context, decide=decide)
    prediction.write(a.out)
    if a.spread:
        prediction.write(a.spread, spread=True)
    if a.decisions:
        prediction.write_decisions(a.decisions)
    if a.segments:
        prediction.write_segments(a.segments)
    if a.timeline:
        prediction.draw_timeline(a.timeline)
    lines = [f"Wrote the scores of {len(prediction.sources):,} frame(s) to {a.out}"]
    if decide and model.chosen_thresholds:
        lines += _threshold_table(model, prediction.minutes() if has_video else {})
    _say(lines, *written)
    return 0


def configure_evaluate(parser: ArgumentParser) -> None:
    _add_model(parser, (*COMPUTING, *READING))
    add = parser.add_argument
    add("frames", type=Path, metavar="FRAMES", help="a frames table with labels; it needs no split")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results and the report")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="THEIRS=OURS",
        help="count a label as a class of ours",
    )
    add(
        "--split",
        type=str.lower,
        choices=("train", "val", "test"),
        help="take only these rows (default: all)",
    )
    add("--context", **CONTEXT)


def evaluate(arguments: Namespace) -> int:
    """Test a run or a pretrained model on another site's frames, and write the report."""
    from endoshot.engine.run.folder import REPORT
    from endoshot.engine.run.results import summary

    a, rename = arguments, _pairs(arguments.rename, "--rename", "THEIRS=OURS")
    model = endoshot.load(a.model, lazy=True, **_choices(a))
    run = model.evaluate(a.frames, a.out, rename=rename, split=a.split, context=a.context, command=a.command)
    print(f"{summary(run)}\nReport: {run.folder / REPORT}")
    return 0


def configure_explain(parser: ArgumentParser) -> None:
    _add_model(parser, COMPUTING)
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE_OR_VIDEO")
    add("--out", type=Path, required=True, metavar="PICTURE", help="the PNG, PDF or SVG to write")
    add("--class", action="append", default=[], dest="names", metavar="NAME", help="default: every class")
    add("--frame", type=int, metavar="N", help="the video's frame, counted from 0")


def explain(arguments: Namespace) -> int:
    """Draw heat maps of the parts of a frame that its scores rest on."""
    from endoshot.engine.inference.pictures.timeline import check_picture

    model = endoshot.load(arguments.model, lazy=True, **_choices(arguments))
    check_picture(arguments.out)
    _check_outputs(arguments, [arguments.out], arguments.image)
    model.explain(arguments.image, *arguments.names, frame=arguments.frame).save(arguments.out)
    _say([f"Wrote {arguments.out}"], arguments.out)
    return 0


def configure_export(parser: ArgumentParser) -> None:
    _add_model(parser, ("threads",))
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a .onnx or .safetensors file"
    )


def export(arguments: Namespace) -> int:
    """Write the whole model as ONNX, or one replicate as safetensors for plain torch.

    Without --replicate, a safetensors file holds the best on the validation frames.
    """
    _check_outputs(arguments, [arguments.out])
    variant, replicate = endoshot.export(arguments.model, arguments.out, **_choices(arguments))
    line = (
        f"Wrote {variant if replicate is None else f'replicate {replicate} of {variant}'} to {arguments.out}"
    )
    if arguments.out.suffix.lower() != ".onnx":
        line += (
            ". It holds one replicate, whose scores differ from predict's mean. A .onnx file holds that mean."
        )
    _say([line], arguments.out)
    return 0


def _add_model(parser: ArgumentParser, options: tuple[str, ...]) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="RUN_OR_MODEL",
        help="a run folder, or a hub name or folder of a model with a text tower",
    )
    add("--classes", type=Path, help="a classes table, which may add classes; it needs only `name`")
    add("--examples", type=Path, metavar="FRAMES", help="a few labelled frames that add or sharpen classes")
    add("--threshold", action="append", default=[], metavar="NAME=VALUE", help="set a class's threshold")
    add("--variant", metavar="NAME", help="default: the only one, or else phrases-zscore")
    add("--replicate", type=int, metavar="I", help="default: the mean over all that have finished")
    add("--encoder", help="for added classes, if the run's encoder has moved or was a file of vectors")
    add("--backbone", metavar="DIR", help="the run's pretrained model, if its folder has moved")
    add("--head", metavar="MODULE:NAME", help="the run's own head, if it has moved")
    add_declared(parser, Options(), options)


def _choices(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `endoshot.load`."""
    thresholds = {}
    for name, text in _pairs(arguments.threshold, "--threshold", "NAME=VALUE").items():
        try:
            thresholds[name] = float(text)
        except ValueError:
            raise InputError(f"--threshold {name}={text}: the value must be a number such as 0.25") from None
    named = ("classes", "examples", "variant", "replicate", "encoder", "backbone", "head")
    choices = {key: getattr(arguments, key) for key in named}
    return choices | {"thresholds": thresholds or None, "options": read_declared(arguments, Options)}


def _pairs(texts: list[str], option: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        left, _, right = map(str.strip, text.rpartition("="))
        if not left or not right or pairs.setdefault(left, right) != right:
            raise InputError(f"{option} {text}: give it as {form}, and once for each name")
    return pairs


def _threshold_table(model: "Model", minutes: dict[str, float]) -> list[str]:
    rows = [["class", "threshold", "from", "minutes" if minutes else ""]]
    for name, (value, origin, doubt) in model.chosen_thresholds.items():
        source = f"{origin} (doubtful)" if doubt else origin
        rows.append([name, f"{value:.4f}", source, f"{minutes[name]:.2f}" if minutes else ""])
    if undecided := [name for name in model.names if name not in model.chosen_thresholds]:
        log.warning(f"Not decided, as they have no threshold: {listed(undecided)}")
    return aligned(rows, left=(0, 2))


def _check_outputs(arguments: Namespace, outputs: list[Path], *inputs: Path) -> None:
    """Refuse, before any work is done, an output that would destroy an input or a part of the model."""
    from endoshot.engine.run.folder import RECORD, open_run

    a = arguments
    run = open_run(a.model) if Path(a.model, RECORD).exists() else None
    settings = [record.settings for record in run.record.variants.values()] if run else []
    named = [name for one in settings for name in (one.encoder, one.backbone, one.init)]
    named += [
        a.classes,
        a.examples,
        a.encoder,
        a.backbone,
        (a.head or "").rpartition(":")[0],
        None if run else a.model,
    ]
    paths = {Path(name).expanduser() for name in named if name}
    read = [*inputs, *(file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))]
    for place, out in enumerate(outputs):
        check_writable(out, [*outputs[:place], *read])
        if run and run.owns(out):
            raise InputError(f"{out} is an input or a part of the run; choose another file to write")


def _say(lines: list[str], *outputs: Path) -> None:
    """On standard output, unless an output may be that."""
    print("\n".join(lines), file=sys.stderr if any(map(is_stream, outputs)) else sys.stdout)
