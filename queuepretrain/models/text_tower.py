"""Any BERT-like transformers model as the text tower. The BERT and RoBERTa families run on packed tokens."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.schema import TextConfig
from queuepretrain.errors import UserError
from queuepretrain.models.attention import attend
from queuepretrain.models.tower import Projection, Tower

PACKED_FAMILIES = {"bert", "roberta", "xlm-roberta", "camembert"}
DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout")


class TextTower(Tower):
    """Takes `tokens` and `mask` [B, L], padded on the right, and `places` [T], the real tokens' flat positions."""

    def __init__(self, backbone: Any, max_tokens: int, dim: int) -> None:
        super().__init__()
        self.backbone = backbone
        config = backbone.config
        self.width = config.hidden_size
        self.projection = Projection(self.width, dim)
        self.is_packed = config.model_type in PACKED_FAMILIES and not getattr(config, "is_decoder", False)
        positions = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
        padding = getattr(positions, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1  # RoBERTa counts from after its pad id
        self.max_tokens = min(max_tokens, getattr(config, "max_position_embeddings", max_tokens) - self.first_position)
        self.word_table.sparse = True  # a step touches only the rows that it reads

    @classmethod
    def from_config(cls, config: TextConfig, dim: int) -> "TextTower":
        try:
            architecture = transformers.AutoConfig.from_pretrained(config.model)
            for key, value in config.options.items():
                if not hasattr(architecture, key):
                    raise ValueError(f"its config has no option '{key}'")
                setattr(architecture, key, value)
            architecture.update({key: config.dropout for key in DROPOUT_KEYS if hasattr(architecture, key)})
            backbone = _create_backbone(architecture, config.model if config.pretrained else None)
        except Exception as error:  # transformers and the hub client raise a dozen unrelated types
            raise UserError(f"cannot build the text model '{config.model}': {error}") from error
        tower = cls(backbone.train(), config.max_tokens, dim)
        tower.freeze(config.freeze)
        return tower

    @classmethod
    def from_description(cls, description: dict[str, Any], dim: int) -> "TextTower":
        architecture = transformers.AutoConfig.for_model(**description["config"])
        return cls(_create_backbone(architecture, None), description["max_tokens"], dim)

    @property
    def description(self) -> dict[str, Any]:
        config = {key: value for key, value in self.backbone.config.to_dict().items() if not key.startswith("_")}
        return {"config": config, "max_tokens": self.max_tokens}

    @property
    def word_table(self) -> nn.Embedding:
        return self.backbone.get_input_embeddings()

    def check_vocabulary(self, tokens: int) -> None:
        if tokens > self.word_table.num_embeddings:
            raise UserError(f"the tokenizer has {tokens} tokens, but the model only {self.word_table.num_embeddings}")

    def layers(self) -> list[list[nn.Parameter]]:
        layers: list[list[nn.Parameter]] = [[]]
        for name, parameter in self.backbone.named_parameters():
            block = re.search(r"\.(\d+)\.", name)
            if block and int(block[1]) + 1 == len(layers):
                layers.append([])
            layers[-1].append(parameter)
        return layers

    def forward(self, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        return self.projection(self.pooled(tokens, mask, places))

    def pooled(self, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        """The mean over real tokens. Without `places`, the transformers model itself runs, on the padded batch."""
        if self.is_packed and places is not None:
            slots = mask.flatten().cumsum(0) - 1  # [B * L] into T; a pad slot repeats a real token and is masked
            hidden = self.run_blocks(self._embed(tokens, places), mask, slots, places)
        else:
            hidden = self.run_block(lambda: self.backbone(input_ids=tokens, attention_mask=mask.long())[0])
        return (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def _embed(self, tokens: Tensor, places: Tensor) -> Tensor:
        embeddings = self.backbone.embeddings
        # Not the module itself: filtering its padding index out of a sparse gradient would wait for the GPU.
        words = functional.embedding(tokens.flatten()[places], self.word_table.weight, sparse=self.word_table.sparse)
        hidden = words + embeddings.token_type_embeddings.weight[0]
        hidden = hidden + embeddings.position_embeddings(places % tokens.shape[1] + self.first_position)
        return embeddings.dropout(embeddings.LayerNorm(hidden))

    def blocks(self, hidden: Tensor, mask: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        """[T, width] in, [B, L, width] out."""
        for layer in self.backbone.encoder.layer:
            hidden = self.run_block(_packed_layer, layer, hidden, mask, slots, places)
        return hidden.index_select(0, slots).unflatten(0, mask.shape)


def _packed_layer(layer: Any, hidden: Tensor, mask: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    """Every matmul with a weight sees real tokens only. Attention alone needs them laid out as [B, L]."""
    attention = layer.attention.self
    device = hidden.device.type
    inputs = hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden
    query, key, value = (
        linear(inputs).index_select(0, slots).view(*mask.shape, attention.num_attention_heads, -1)
        for linear in (attention.query, attention.key, attention.value)
    )
    dropout = attention.dropout.p if attention.training else 0.0
    mixed = attend(query, key, value, mask[:, None, None], dropout)
    hidden = layer.attention.output(mixed.flatten(0, 1).index_select(0, places), hidden)
    return layer.output(layer.intermediate(hidden), hidden)


def _create_backbone(architecture: Any, source: str | None) -> Any:
    model_class = transformers.MODEL_MAPPING[type(architecture)]
    has_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    if source is None:
        return model_class(architecture, **options)
    backbone, report = model_class.from_pretrained(
        source, config=architecture, dtype=torch.float32, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}; text.pretrained=false starts from random")
    return backbone
