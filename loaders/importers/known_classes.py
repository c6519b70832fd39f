"""A first classes table to edit. The sentences are model-written; they are not the paper's."""

import csv
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from endoshot.loaders.importers.reading import Row
from endoshot.loaders.tables.classes import Classes, class_key

KNOWN = Path(__file__).with_suffix(".csv")  # the classes of the surgical datasets that can be imported
MOST_LOST = 0.25  # of the frames that show a class: what rare classes may cost the training as unseen ones
CHOLEC80 = ("Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "Irrigator", "SpecimenBag")
# in the order of its COCO files
CHOLEC_INSTANCE_SEG = ("grasper", "hook", "irrigator", "clipper", "bipolar", "scissors", "snare")
FINDINGS = (  # in the order of CXR-ML-GZSL's lists and of its class vectors
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening", "Hernia"),
)
UNSEEN_FINDINGS = {"edema", "pneumonia", "emphysema", "fibrosis"}  # those that CXR-ML-GZSL holds out


def in_known_order(names: Iterable[str], *orders: Sequence[str]) -> list[str]:
    """For a source that gives none: the order of a dataset that has all these classes, or else the alphabet's."""
    found = sorted(set(names))
    for order in (*orders, CHOLEC80, FINDINGS):
        places = {class_key(name): place for place, name in enumerate(order)}
        if all(class_key(name) in places for name in found):
            return sorted(found, key=lambda name: places[class_key(name)])
    return found


def draft_classes(names: Sequence[str], rows: Sequence[Row]) -> Classes:
    """Known instruments get a sentence. Their groups are fixed, but beside robotic or eye tools rarity decides."""
    table = csv.DictReader(KNOWN.read_text(encoding="utf-8").splitlines())
    known = {class_key(name): entry for entry in table for name in entry["names"].split("|")}
    groups, phrases, fields = [], [], set()
    for name in names:
        key = class_key(name).replace("canula", "cannula")  # as CATARACTS first spelled it
        entry = known.get(key, {})
        groups.append("s2" if key in UNSEEN_FINDINGS else entry.get("group", "seen"))
        phrases.append(entry.get("phrase", ""))
        fields.add(entry.get("field"))
    if fields & {"robotic", "eye"}:
        groups = _groups_by_rarity(names, rows)
    return Classes(tuple(names), tuple(groups), tuple(phrases))


def _groups_by_rarity(names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """The rarest classes are unseen, up to half of all. A class of one video cannot be both validated and tested."""
    places, key_of = defaultdict[str, set[int]](set), functools.cache(class_key)
    for place, row in enumerate(rows):
        for name in row.labels:
            places[key_of(name)].add(place)
    allowed = MOST_LOST * sum(bool(row.labels) for row in rows)
    rarest_first = sorted(places, key=lambda key: (len(places[key]), key))
    lost, unseen = set[int](), list[str]()
    for key in rarest_first[: len(places) // 2]:
        if len(lost | places[key]) <= allowed:
            lost |= places[key]
            unseen.insert(0, key)
    s1 = [key for key in unseen if len({rows[i].video or i for i in places[key]}) > 1][: len(unseen) // 2]
    groups = dict.fromkeys(unseen, "s2") | dict.fromkeys(s1 if len(s1) > 1 else [], "s1")
    return [groups.get(class_key(name), "seen") for name in names]


def without_lone_classes(draft: Classes) -> Classes:
    """A group of one has no accuracy, and one seen class has nothing to be ranked against."""
    groups = list(draft.groups)
    unseen = sorted((c for c, group in enumerate(groups) if group != "seen"), key=groups.__getitem__)
    for c in unseen[: max(0, 2 - groups.count("seen"))]:
        groups[c] = "seen"
    if groups.count("s2") == 1:
        groups = ["s2" if group == "s1" else group for group in groups]
    return replace(draft, groups=tuple(group if groups.count(group) > 1 else "seen" for group in groups))
