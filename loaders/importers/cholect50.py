"""CholecT50: one JSON file per video, which maps each labelled second to its triplets."""

from endoshot.loaders.importers.join import LabelledVideo, join_by_number
from endoshot.loaders.importers.naming import video_number
from endoshot.loaders.importers.numbering import FPS
from endoshot.loaders.importers.rows import Dataset, Request, read_json

INSTRUMENT = 1  # its place among a triplet's 15 numbers
NO_INSTRUMENT = -1


def read(request: Request) -> Dataset:
    """Read `VIDNN.json` files, keeping each triplet's instrument."""
    dataset, videos = Dataset(), []
    for file in request.label_files("*.json"):
        if video_number(file.stem) is None and file != request.source:
            continue
        content, place = read_json(file), "categories.instrument"
        try:
            names = {int(key): str(name) for key, name in content["categories"]["instrument"].items()}
            place, labels = "annotations", {}
            for second, triplets in content["annotations"].items():
                place = f"frame {second}"
                instruments = {triplet[INSTRUMENT] for triplet in triplets} - {NO_INSTRUMENT}
                labels[int(second) * FPS] = [names[instrument] for instrument in instruments]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"no entry {error}" if isinstance(error, KeyError) else str(error)
            dataset.problems.append(f"{file}, {place}: not as CholecT50 writes it ({cause})")
            continue
        dataset.names += [names[key] for key in sorted(names)]
        videos.append(LabelledVideo(file, file.stem, labels))
    if not videos and not dataset.problems:
        dataset.problems.append(f"{request.source}: no file named like VID01.json")
    return join_by_number(request, videos, dataset, published="from-0")
