"""Label Studio's JSON export: a task for each image, with what each person made of it."""

from collections import Counter
from typing import Any

from endoshot.loaders.importers.known_classes import in_known_order
from endoshot.loaders.importers.label_lists import Attributes, region_labels
from endoshot.loaders.importers.matching.by_name import ImagesByName
from endoshot.loaders.importers.matching.naming import is_image, without_address
from endoshot.loaders.importers.reading import Dataset, Request, Row, read_json


def read(request: Request) -> Dataset:
    """An image's classes are its choices and its regions' labels. A model's predictions are no labels."""
    dataset, attributes, left_out = Dataset(), Attributes(request.columns.attributes), Counter[str]()
    images = ImagesByName(request, dataset)
    for file in request.label_files("*.json"):
        tasks = read_json(file)
        if file != request.source and not isinstance(tasks, list):
            continue
        dataset.read.add(file)
        for place, task in enumerate(tasks if isinstance(tasks, list) else [tasks], 1):
            where = f"{file}, task {place}"
            with dataset.parsing(where, "not an image's task in Label Studio's full JSON"):
                name, answers = _image(task["data"]), _answers(task["annotations"], attributes)
                if len(answers) == 1:
                    images.add(name, Row(labels := sorted(*answers), "", request.split_of(file)), file, where)
                    dataset.names += labels
                elif answers:
                    left_out["whose annotations disagree"] += 1
                else:
                    left_out["that were skipped or never labelled"] += 1
    attributes.finish(request.source)
    dataset.warnings += [f"left out {count:,} images {why}" for why, count in left_out.items()]
    dataset.names = in_known_order(dataset.names)
    return images.finish()


def _image(data: dict[str, Any]) -> str:
    names = [one for one in data.values() if is_image(without_address(str(one)))]
    if len(names) != 1:
        raise TypeError(f"its data names {len(names)} image files")
    return str(names[0])


def _answers(annotations: list[Any], attributes: Attributes) -> set[frozenset[str]]:
    """Each different set of classes that was given; those marked as ground truth overrule the others."""
    done = [one for one in annotations if not one.get("was_cancelled")]
    answers = set()
    for one in [one for one in done if one.get("ground_truth")] or done:
        names = []
        for result in one["result"]:
            names += attributes.labels(result.get("from_name", ""), region_labels(result.get("value", {})))
        answers.add(frozenset(names))
    return answers
