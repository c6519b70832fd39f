"""`--backbone A+B`: models side by side. Each gives its vector at unit length, and these are joined."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endoshot.loaders.pretrained import JOINER, SEVERAL, Pretrained


def joined(parts: Sequence[Pretrained]) -> Pretrained:
    """It takes frames as the first does."""
    name, revision = JOINER.join(one.name for one in parts), "+".join(one.revision for one in parts)
    width, has_text = sum(one.width for one in parts), all(one.has_text for one in parts)
    first = parts[0]
    return Pretrained(name, SEVERAL, revision, width, first.size, first.mean, first.deviation, has_text)


def joined_vectors(vectors: Sequence[Tensor]) -> Tensor:
    return torch.cat([F.normalize(one.float(), dim=1) for one in vectors], 1)


class SideBySide(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, parts: Sequence[Pretrained], networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        mean, std = torch.tensor([(one.mean, one.deviation) for one in parts])[..., None, None].unbind(1)
        self.register_buffer("scale", std[0] / std)  # from the first's normalisation to each one's own
        self.register_buffer("shift", (mean[0] - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        vectors = [one(images * self.scale[i] + self.shift[i]) for i, one in enumerate(self.networks)]
        return joined_vectors(vectors)
