"""A first classes table to edit. The sentences are model-written; they are not the paper's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from endoshot.loaders.tables.classes import Classes, class_key

INSTRUMENTS = {
    "grasper": (
        "seen",
        "A grasper is a long thin shaft ending in two blunt, serrated metal jaws that open and close to "
        "hold and pull tissue.",
    ),
    "hook": (
        "seen",
        "A hook is a long insulated shaft ending in a single small L-shaped tip, without jaws, that "
        "lifts tissue and cuts it with electric current.",
    ),
    "clipper": (
        "seen",
        "A clipper is a thick shaft ending in two short, rigid metal jaws that carry a clip and close it "
        "around a duct or an artery.",
    ),
    "bipolar": (
        "s1",
        "A bipolar forceps is a long insulated shaft ending in two flat metal jaws that hold tissue and "
        "seal it with electric current.",
    ),
    "specimenbag": (
        "s1",
        "A specimen bag is a soft, pale, crumpled plastic pouch, without shaft or jaws, that wraps the "
        "gallbladder for removal.",
    ),
    "scissors": (
        "s2",
        "Scissors are a long thin shaft ending in two short, sharp, curved metal blades that open and "
        "close to cut a duct or an artery.",
    ),
    "irrigator": (
        "s2",
        "An irrigator is a long straight metal tube with small holes at its blunt open tip, without "
        "jaws, that rinses and sucks up fluid.",
    ),
    "snare": (
        "s2",
        "A snare is a thin shaft ending in a loop of thread or wire, without jaws, that is drawn tight "
        "around a duct or a piece of tissue.",
    ),
}
OTHER_NAMES = {
    "bag": "specimenbag",
    "bipolarforceps": "bipolar",
    "clipapplier": "clipper",
    "irrigation": "irrigator",
    "scissor": "scissors",
    "suctionirrigation": "irrigator",
    "suctionirrigator": "irrigator",
}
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


def draft_classes(names: Sequence[str]) -> Classes:
    """Known instruments get a group and a sentence. Other classes start as `seen`, with no sentence."""
    entries = [
        INSTRUMENTS.get(OTHER_NAMES.get(key, key), ("s2" if key in UNSEEN_FINDINGS else "seen", ""))
        for key in map(class_key, names)
    ]
    return Classes(tuple(names), tuple(group for group, _ in entries), tuple(text for _, text in entries))


def without_lone_classes(draft: Classes) -> Classes:
    """A group of one has no accuracy, and one seen class has nothing to be ranked against."""
    groups = list(draft.groups)
    unseen = sorted((c for c, group in enumerate(groups) if group != "seen"), key=groups.__getitem__)
    for c in unseen[: max(0, 2 - groups.count("seen"))]:
        groups[c] = "seen"
    if groups.count("s2") == 1:
        groups = ["s2" if group == "s1" else group for group in groups]
    return replace(draft, groups=tuple(group if groups.count(group) > 1 else "seen" for group in groups))
