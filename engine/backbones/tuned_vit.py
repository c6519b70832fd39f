"""A library's vision transformer with its encoder blocks in C++, for one frame at a time on a CPU.

The blocks are 97 % of SigLIP base's arithmetic. Positions and pooling, in which models differ, stay the library's.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from endoshot.engine.errors import FaultyPathError
from endoshot.kernels.processor import instruction_set
from endoshot.kernels.vit import ACTIVATIONS, Block, Linear, Norm, PackedBlock, PackedLinear
from endoshot.loaders.common.log import log

KINDS = {  # the blocks that may have the formula of kernels/vit.py
    *("modeling_siglip.SiglipEncoderLayer", "modeling_clip.CLIPEncoderLayer", "modeling_vit.ViTLayer"),
    *("modeling_dinov2.Dinov2Layer", "modeling_dinov2_with_registers.Dinov2WithRegistersLayer"),
    "modeling_siglip2.Siglip2EncoderLayer",
    *("vision_transformer.Block", "transformer.ResidualAttentionBlock"),  # timm's and open_clip's
}
QKV = ("qkv", "q_proj", "query", "k_proj", "key", "v_proj", "value")
LEAST_COSINE = {"fp32": 0.999999, "bf16": 0.995, "int8": 0.99}  # to the library's features; below is a fault


class TunedBlock(nn.Module):
    def __init__(self, block: PackedBlock, in_tuple: bool) -> None:
        super().__init__()
        self.block, self.in_tuple, self.first_token_only = block, in_tuple, False

    def forward(self, hidden_states: Tensor, *unused: object, **options: object) -> Tensor | tuple[Tensor]:
        out = torch.empty(hidden_states.shape)
        count = 1 if self.first_token_only else out.shape[1]
        for tokens, result in zip(hidden_states.contiguous().numpy(), out.numpy(), strict=True):
            result[:count], result[count:] = self.block(tokens, count), torch.nan
        return (out,) if self.in_tuple else out  # as transformers 4 does


class Patches(nn.Module):
    """A convolution whose patches do not overlap, as the product that it is, in fp32."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight  # whose dtype the libraries ask for
        self.side = convolution.stride[0]
        linear = Linear(self.weight.data.flatten(1), _bias(convolution))
        self.linear = PackedLinear(linear, "fp32", instruction_set())

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self.side, self.side).unfold(3, self.side, self.side).movedim(1, 3)
        rows = patches.flatten(3).flatten(0, 2).contiguous().numpy()
        out = torch.from_numpy(self.linear(rows, self.linear.room(len(rows))))
        return out.unflatten(0, patches.shape[:3]).movedim(3, 1)


@torch.no_grad()
def tuned(network: nn.Module, images: Tensor, precision: str) -> nn.Module | None:
    """A copy of `network` that has agreed with it on `images`; or None, if none of its blocks has our formula."""
    if not (candidates := [m for m in network.modules() if _kind(m) in KINDS]):
        return None
    replaced: dict[int, Any] = {}

    def replace(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        masked = sum(isinstance(one, Tensor) for one in (*arguments, *options.values())) > 1
        if not masked and (block := _block(module)):
            packed = PackedBlock(block, precision, instruction_set())
            replaced[id(module)] = TunedBlock(packed, isinstance(output, tuple))

    hooks = [module.register_forward_hook(replace, with_kwargs=True) for module in candidates]
    try:
        right = network(images)  # which reaches no block of a text tower
    finally:
        for hook in hooks:
            hook.remove()
    if not (count := len(replaced)) or not right.isfinite().all():
        return None
    last = list(replaced.values())[-1]
    replaced |= {id(m): Patches(m) for m in network.modules() if type(m) is nn.Conv2d and _cuts_patches(m)}
    ours = copy.deepcopy(network, replaced | {id(weight): weight for weight in network.parameters()})
    # Most models read only the class token of the last block. If this one reads others, their NaNs show it.
    last.first_token_only = True
    last.first_token_only = bool(ours(images[:1]).isfinite().all())
    cosine = float(torch.cosine_similarity(ours(images).double(), right.double()).min())
    if not cosine >= LEAST_COSINE[precision]:
        raise FaultyPathError(
            f"in {precision}, the tuned model's features have a cosine of only {cosine:.6f} to the library's. "
            "Use --backend reference, or another --precision"
        )
    log.info(
        f"Running {count} blocks in C++. On the first frames, the cosine to the library's features is {cosine:.6f}"
    )
    return ours


def _kind(module: nn.Module) -> str:
    return f"{type(module).__module__.rpartition('.')[2]}.{type(module).__name__}"


def _cuts_patches(layer: nn.Conv2d) -> bool:
    is_plain = layer.padding in ("valid", (0, 0)) and layer.dilation == (1, 1) and layer.groups == 1
    return is_plain and len({*layer.kernel_size, *layer.stride}) == 1


def _block(module: nn.Module) -> Block | None:
    """Its weights, found by their types and order, as names differ between libraries and their versions."""
    parts = list(module.named_modules())
    linears = [(name.rpartition(".")[2], m) for name, m in parts if isinstance(m, nn.Linear)]
    qkv = [m for wanted in QKV for name, m in linears if name == wanted]
    qkv += [_joint_projection(m) for _, m in parts if getattr(m, "in_proj_weight", None) is not None]
    others = [m for name, m in linears if name not in QKV]
    norms = [m for _, m in parts if isinstance(m, nn.LayerNorm) and m.weight is not None]
    known = {id(weight) for m in (*qkv, *others, *norms) for weight in m.parameters()}
    layer_scales = [weight for weight in module.parameters() if id(weight) not in known]
    heads = [
        getattr(m, key) for _, m in parts for key in ("num_heads", "num_attention_heads") if hasattr(m, key)
    ]
    leaves = [m for _, m in parts if not [*m.children(), *m.parameters()]]
    activations = [name for m in leaves if (name := _activation(m)) != "none"]
    if not (qkv and heads and len(others) == 3 and len(norms) == 2 and len(layer_scales) in (0, 2)):
        return None
    project, expand, contract = others
    if len(activations) != 1 or activations[0] is None or expand.out_features != contract.in_features:
        return None
    first, second = (Norm(m.weight.data, _bias(m), m.eps) for m in norms)
    after_attention, after_mlp = (scale.data for scale in layer_scales or torch.ones(2, 1))
    return Block(
        Linear(torch.cat([m.weight.data for m in qkv]), torch.cat([_bias(m) for m in qkv]), first),
        heads[0],
        Linear(project.weight.data * after_attention[:, None], _bias(project) * after_attention),
        Linear(expand.weight.data, _bias(expand), second, activations[0]),
        Linear(contract.weight.data * after_mlp[:, None], _bias(contract) * after_mlp),
    )


def _joint_projection(attention: Any) -> nn.Linear:
    """open_clip keeps the weights of query, key and value outside any layer."""
    layer = nn.Linear(1, 1, device="meta")
    layer.weight, layer.bias = attention.in_proj_weight, attention.in_proj_bias
    return layer


def _bias(module: nn.Linear | nn.LayerNorm | nn.Conv2d) -> Tensor:
    return torch.zeros(len(module.weight)) if module.bias is None else module.bias.data


def _activation(module: nn.Module) -> str | None:
    """Which of ours a module without weights computes, if any."""
    x = torch.cat([torch.linspace(-6, 6, 64), torch.tensor([-1e3, -30, 30, 1e3])])  # `gelu_10` clips at 10
    found = module(x.clone())
    return next((name for name, f in ACTIVATIONS.items() if torch.allclose(found, f(x), atol=1e-5)), None)
