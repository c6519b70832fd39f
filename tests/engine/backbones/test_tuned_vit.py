import numpy as np
import pytest
import torch
from tiny_models import random_frames

from endoshot.engine.backbones import tuned_vit
from endoshot.engine.backbones.embedder import CpuEmbedder, Engine
from endoshot.engine.backbones.tuned_vit import TunedBlock, tuned
from endoshot.engine.errors import FaultyPathError
from endoshot.loaders.pretrained.libraries import Pooled
from endoshot.loaders.pretrained.model import describe

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
SIZES = {"hidden_size": 42, "num_hidden_layers": 2, "num_attention_heads": 3}
VISION = SIZES | {"image_size": 35, "patch_size": 7}
TOWERS = {
    "text_config": SIZES | {"vocab_size": 9, "intermediate_size": 8},
    "vision_config": VISION | {"intermediate_size": 131},
}
CONFIGS = {
    "siglip": TOWERS,  # which SigLIP 2 is too, at a fixed size
    "siglip2": TOWERS,
    "clip": TOWERS,
    "dinov2": VISION | {"image_size": 70},
    "dinov2_with_registers": VISION,
    "vit": VISION | {"intermediate_size": 50, "qkv_bias": False},
}


def disturbed(network):
    """Fresh biases, norms and layer scales are all 0 or 1, which would hide a mix-up."""
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.data = weight.data + torch.randn(weight.shape) * (0.3 if weight.dim() == 1 else 0.1)
    return network.eval()


def from_transformers(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    return disturbed(Pooled(transformers.AutoModel.from_config(config), True))


def from_timm(**changes):
    sizes = {"img_size": 35, "patch_size": 7, "embed_dim": 42, "depth": 2, "num_classes": 0}
    return disturbed(timm.create_model("vit_tiny_patch16_224", **sizes | changes))


def from_open_clip():
    from open_clip.transformer import QuickGELU, VisionTransformer

    sizes = {"image_size": 35, "patch_size": 7, "width": 42, "layers": 2, "heads": 3, "mlp_ratio": 2}
    return disturbed(VisionTransformer(**sizes, ls_init_value=0.5, act_layer=QuickGELU))


def images(count=2):
    return torch.randn(count, 35, 35, 3).permute(0, 3, 1, 2)


def blocks(network):
    return sum(isinstance(module, TunedBlock) for module in network.modules())


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-5), ("bf16", 0.02), ("int8", 0.05)])
@pytest.mark.parametrize("kind", [*CONFIGS, "timm", "timm-scaled", "open_clip"])
@torch.no_grad()
def test_it_gives_the_features_of_the_library_and_leaves_that_model_alone(kind, precision, bound):
    scaled = {"init_values": 0.5, "reg_tokens": 2, "global_pool": "map", "act_layer": "gelu_tanh"}
    others = {"timm": from_timm, "timm-scaled": lambda: from_timm(**scaled), "open_clip": from_open_clip}
    network = from_transformers(kind) if kind in CONFIGS else others[kind]()
    ours, new = tuned(network, images(), precision), images(3)
    assert (blocks(ours), blocks(network)) == (2, 0)
    shortened = [module.first_token_only for module in ours.modules() if isinstance(module, TunedBlock)]
    assert shortened == [False, kind not in ("siglip", "siglip2", "timm-scaled")]
    assert (ours(new) - network(new)).norm() < bound * network(new).norm()


class ClippedGELU(torch.nn.GELU):
    def forward(self, x):
        return super().forward(x).clamp(-10, 10)


@pytest.mark.parametrize(
    "changes",
    [
        {"qk_norm": True},
        {"act_layer": "relu"},
        {"act_layer": ClippedGELU},
        {"norm_layer": "rmsnorm"},
        {"mlp_layer": timm.layers.GluMlp},
        {"mlp_layer": timm.layers.SwiGLU},
        {"block_fn": timm.models.vision_transformer.ResPostBlock},
    ],
    ids=str,
)
def test_blocks_with_another_formula_stay_the_library_s(changes):
    assert tuned(from_timm(**changes), images(), "fp32") is None


def test_a_wrong_block_is_caught_on_the_first_frames(monkeypatch):
    monkeypatch.setattr(tuned_vit, "QKV", ("k_proj", "key", "q_proj", "query", "v_proj", "value"))
    with pytest.raises(FaultyPathError, match=r"cosine of only .* --backend reference"):
        tuned(from_transformers("siglip"), images(), "fp32")


def test_a_black_start_is_not_what_the_blocks_are_checked_on(models, monkeypatch):
    checked, (frames, wanted) = [], random_frames(48)
    monkeypatch.setattr("endoshot.engine.backbones.embedder.tuned", lambda _, own, __: checked.extend(own))
    first = [*np.zeros_like(frames), *frames[:2]]
    CpuEmbedder(describe(str(models.siglip), None), Engine(torch.device("cpu"), "bf16", "fused"), first)
    assert [any(torch.allclose(one, image) for one in checked) for image in wanted] == [True, True, False]
