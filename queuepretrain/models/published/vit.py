"""Another library's ViT as the options of a timm one."""

from typing import Any, NamedTuple

from queuepretrain.models.published.source import UnsupportedError

# Any ViT of a family is its base model with other sizes.
PLAIN, CLIP, SIGLIP = "vit_base_patch16_224", "vit_base_patch16_clip_224", "vit_base_patch16_siglip_224"
ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
CLIP_EPS, TIMM_EPS = 1e-5, 1e-6
TRANSFORMERS_KEYS = (  # of VitShape's fields
    "image_size",
    "patch_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "layer_norm_eps",
)


def mlp_ratio(width: int, hidden: int) -> float:
    """timm and open_clip multiply it by the width and round down."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width


class VitShape(NamedTuple):
    size: int
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int  # the width inside an MLP
    activation: str  # as transformers names it
    eps: float

    @classmethod
    def of_transformers(cls, config: dict[str, Any]) -> "VitShape":
        return cls(*(config[key] for key in TRANSFORMERS_KEYS))

    def options(self, architecture: str) -> dict[str, Any]:
        if self.activation not in ACTIVATIONS:
            raise UnsupportedError(f"its image tower has the activation {self.activation}")
        options = {
            "img_size": [self.size, self.size],
            "patch_size": self.patch,
            "embed_dim": self.width,
            "depth": self.depth,
            "num_heads": self.heads,
            "mlp_ratio": mlp_ratio(self.width, self.hidden),
            "act_layer": ACTIVATIONS[self.activation],
        }
        if architecture == CLIP and self.eps == CLIP_EPS:
            return options
        if self.eps > TIMM_EPS:  # a smaller one, as ViT's 1e-12, changes no vector by more than rounding does
            raise UnsupportedError(f"its image tower has a layer norm with eps {self.eps}")
        return options | {"norm_layer": "layernorm"}
