"""What a method is called in the report: what it is, such as "SigLIP base, adapter, ASL"."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from endoshot.engine.report.wording import counted
from endoshot.engine.settings import LOSS_CHOICES, Settings
from endoshot.loaders.pretrained import JOINER, is_feature_file, model_names

SPELLINGS = ("SigLIP", "CLIP", "DINO", "ViT", "ResNet", "ConvNeXt", "EfficientNet", "Swin", "DenseNet-")
HEADS = {"mlp": "MLP", "none": "untrained"}
TEXT = {
    "embedding": {"labels": "names", "phrases": "sentences"},
    "normalize": {"raw": "raw", "zscore": "z-scored", "zscore-vector": "z-scored per vector"},
}


def model_title(backbone: str) -> str:
    """A hub name, or a folder named after one, without its owner, patch and size. Others keep their names."""
    if len(names := model_names(backbone)) > 1:
        return JOINER.join(map(model_title, names))
    own = Path(backbone).name.rpartition(":")[2]
    name = spelled = re.sub(r"[-_](patch\d+|\d{3})(?=$|[-_.])", "", own)
    for word in SPELLINGS:
        spelled = re.sub(rf"(?i)(?<![a-z]){word.rstrip('-')}(?![a-uw-z])", word, spelled)
    is_own = (
        ":" in backbone or is_feature_file(backbone) or (Path(backbone).is_absolute() and spelled == name)
    )
    return own if is_own else re.sub(r"(?<!DenseNet)[-_]", " ", spelled)


def method_titles(variants: Mapping[str, Sequence[Settings]]) -> dict[str, str]:
    """A different one for each name. A sweep that each fold decides anew has several settings."""
    every = [one for own in variants.values() for one in own]
    varied = {key for key in TEXT if len({getattr(one, key) for one in every}) > 1}
    plain = {}
    for name, own in variants.items():
        first, *others = (_parts(one, varied) for one in own)
        shared = [part for part in first if all(part in other for other in others)]
        plain[name] = ", ".join([*shared, "tuned"] if others else shared)
    titles, named = {}, set()
    for name, title in plain.items():
        alike = [asdict(one) for other, own in variants.items() if plain[other] == title for one in own[:1]]
        settings = variants[name][0].in_use if len(variants[name]) == 1 else {}
        differing = (
            f"{key.replace('_', ' ')} {Path(value).name if isinstance(value, str) else value}"
            for key, value in settings.items()
            if key != "sweep" and not isinstance(value, dict) and any(one[key] != value for one in alike)
        )
        titles[name] = ", ".join([title, *differing])
        if any(one[key] != alike[0][key] for one in alike for key in ("groups", "phrases")):
            named.add(name)  # these are too long to spell out
    uses = Counter(titles.values())
    return {
        name: f"{title} ({name})" if uses[title] > 1 or name in named else title
        for name, title in titles.items()
    }


def _parts(settings: Settings, varied: set[str]) -> list[str]:
    head, loss = (code.rpartition(":")[2] for code in (settings.head, settings.loss))
    parts = {
        model_title(settings.backbone): True,
        "fine-tuned": settings.finetune and (settings.is_pretrained or settings.init),
        HEADS.get(head, head): settings.is_pretrained or head != "mlp",
        loss.upper() if loss in LOSS_CHOICES else loss: settings.trained_epochs and loss != "ranking",
        **{
            words[getattr(settings, key)]: key in varied
            or not settings.is_pretrained
            or getattr(settings, key) != getattr(Settings, key)
            for key, words in TEXT.items()
        },
        "two optimizers": settings.optimizer == "split",
        f"few-shot ({counted(settings.shots, 'example')})": settings.shots,
        "video context": settings.context == "video",
        "shuffled text": settings.shuffle_text,
        "no s2 text": settings.no_s2_text,
    }
    return [part for part, applies in parts.items() if applies]
