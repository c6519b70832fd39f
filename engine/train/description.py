"""What a run says of itself before it trains: its path, its frames and its warnings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.engine.settings import AUTO, Options
from endoshot.loaders.common.errors import listed, with_holders
from endoshot.loaders.common.log import log

LISTED_PARTS, LISTED_FRAMES = 3, 20


def describe(runs: Sequence[Run], loaded: Sequence[Inputs], options: Options, lanes: int) -> None:
    """`runs` and `loaded` have an entry for each part. What variants or parts share is said once."""
    record = runs[0].record
    used, card = record.configuration, record.hardware
    machine = card.get("gpu") or f"{card['processor']}, {card['instructions']}"
    path = f"back end {used['backend']}, precision {used['precision']}, decoder {used['decoder']}"
    log.info(f"Device {used['device']} ({machine}), {path}, concurrency {lanes}, threads {used['threads']}")
    if options.concurrency != AUTO and lanes < int(options.concurrency):
        log.warning(f"--concurrency {options.concurrency} is more than there is work or free memory for")
    if record.crop:
        log.info(f"Cropping {record.crop} off each frame")

    by_variant = defaultdict[str, list[VariantRecord]](list)
    warned = defaultdict[str, list[str]](list)
    for run, inputs in zip(runs, loaded, strict=True):
        for variant in inputs.variants:
            by_variant[variant.name].append(own := run.record.variants[variant.name])
            warned[variant.part] += own.warnings
    for line in dict.fromkeys(line for parts in by_variant.values() for line in _variant_lines(parts)):
        log.info(line)
    for warning, parts in with_holders(list(warned.items())):
        where = f" in {listed(parts, LISTED_PARTS)}" if parts else ""
        log.warning(f"Warning{where}: {warning}")
    for frame, cause in list(loaded[0].skipped.items())[:LISTED_FRAMES]:
        log.warning(f"Skipped {frame}: {cause}")


def _variant_lines(parts: Sequence[VariantRecord]) -> list[str]:
    lines, first = [], parts[0]
    if first.pretrained:
        lines.append(f"Backbone {first.pretrained}, {'frozen' if first.settings.is_frozen else 'fine-tuned'}")
    each = f" in each of {len(parts)} parts" if len(parts) > 1 else ""
    kept, left = _counts([one.frames for one in parts]), _counts([one.left_out for one in parts])
    return [*lines, f"Frames{each}: {kept}; left out: {left or 'none'}"]


def _counts(parts: Sequence[Mapping[str, int]]) -> str:
    """Such as "98 to 173 train, 60 val"."""
    texts = []
    for what in dict.fromkeys(what for counts in parts for what in counts):
        numbers = [counts.get(what, 0) for counts in parts]
        least, most = min(numbers), max(numbers)
        texts.append(f"{least:,} {what}" if least == most else f"{least:,} to {most:,} {what}")
    return ", ".join(texts)
