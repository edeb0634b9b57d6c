"""Any BERT-like transformers model as the text tower. The BERT and RoBERTa families run on packed tokens."""

import inspect
import re
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.config.pretraining import TextConfig
from queuepretrain.errors import UserError
from queuepretrain.models.description import SIGLIP_TEXT, Pooling, TextDescription
from queuepretrain.models.fast import switch
from queuepretrain.models.fast.packed_layers import Layout, Packing, can_pack, run_layer
from queuepretrain.models.published.sentence_model import read_sentence_model
from queuepretrain.models.towers.rebuilding import check_rebuilds
from queuepretrain.models.towers.tower import Projection, Tower

DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout")


class TextTower(Tower):
    """Takes `tokens` and `mask` [B, L], padded on the right, and `places` [T], the real tokens' flat positions."""

    has_large_channels = True

    def __init__(self, backbone: Any, description: TextDescription, dim: int) -> None:
        super().__init__()
        self.backbone, self.base = backbone, description.base
        self.pooling, self.prefix = description.pooling, description.prefix
        config = backbone.config
        self.width = self._pooled_width()
        if dim:
            self.projection = Projection(self.width, dim)
        self.is_packed = switch.packs_tokens(config)
        positions = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
        padding = getattr(positions, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1  # RoBERTa counts from after its pad id
        self.limit_tokens(description.max_tokens)
        self.word_table.sparse = True  # a step touches only the rows that it reads

    def _pooled_width(self) -> int:
        return self.backbone.config.hidden_size

    @classmethod
    def from_config(cls, config: TextConfig, dim: int) -> Self:
        try:
            architecture = transformers.AutoConfig.from_pretrained(config.model, trust_remote_code=False)
            if hasattr(architecture, "vision_config"):
                raise ValueError(f"it has an image tower too. To start from both, set init={config.model}")
            for key, value in config.options.items():
                if not hasattr(architecture, key):
                    raise ValueError(f"its config has no option '{key}'")
                setattr(architecture, key, value)
            architecture.update({key: config.dropout for key in DROPOUT_KEYS if hasattr(architecture, key)})
            backbone = create_text_backbone(architecture, config.model if config.pretrained else None)
        except Exception as error:  # transformers and the hub client raise a dozen unrelated types
            raise UserError(f"cannot build the text model '{config.model}': {error}") from error
        is_published = config.pretrained and not Path(config.model).exists()
        base = config.model if is_published else None
        sentence = read_sentence_model(config)
        described = TextDescription(
            config={}, max_tokens=config.max_tokens, base=base, pooling=sentence.pooling, prefix=sentence.prefix
        )
        tower = cls(backbone.train(), described, dim)
        check_rebuilds(f"the text model '{config.model}'", backbone, tower.description, _described_backbone)
        return tower

    @classmethod
    def from_description(cls, description: TextDescription, dim: int) -> Self:
        return cls(_described_backbone(description), description, dim)

    @property
    def description(self) -> TextDescription:
        config = {key: value for key, value in self.backbone.config.to_dict().items() if not key.startswith("_")}
        return TextDescription(
            config=config, max_tokens=self.max_tokens, base=self.base, pooling=self.pooling, prefix=self.prefix
        )

    @property
    def can_split(self) -> bool:
        return can_pack(self.backbone.config)

    @property
    def word_table(self) -> nn.Embedding:
        return self.backbone.get_input_embeddings()

    def limit_tokens(self, wanted: int) -> None:
        """To no more than it has positions for."""
        positions = getattr(self.backbone.config, "max_position_embeddings", None)
        self.max_tokens = min(wanted, positions - self.first_position) if positions else wanted

    def row_tables(self) -> list[Tensor]:
        return [self.word_table.weight]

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
        """Without `places`, the transformers model itself runs, on the padded batch."""
        if self.is_packed and places is not None:
            packing = self._packing(mask, places, tokens)
            hidden = packing.by_item(self.run_blocks(self._embedded(tokens, packing), packing))
        else:
            hidden = self.run_block(lambda: self.backbone(input_ids=tokens, attention_mask=mask.long())[0])
        return pool(hidden, mask, self.pooling)

    def states_below(self, blocks: int, tokens: Tensor, mask: Tensor, places: Tensor | None = None) -> Tensor:
        packing = self._packing(mask, places, tokens)
        return packing.by_item(self._run_layers(slice(blocks), self._embedded(tokens, packing), packing))

    def pooled_from(self, blocks: int, states: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        packing = self._packing(mask, mask.flatten().nonzero()[:, 0])
        return self._pooled_above(blocks, packing.flat(states).float(), packing)

    def words(self, tokens: Tensor) -> Tensor:
        # Not the module itself: filtering its padding index out of a sparse gradient would wait for the GPU.
        return functional.embedding(tokens, self.word_table.weight, sparse=self.word_table.sparse)

    def embed(self, words: Tensor, positions: Tensor) -> Tensor:
        embeddings = self.backbone.embeddings
        hidden = words + embeddings.token_type_embeddings.weight[0]
        hidden = hidden + embeddings.position_embeddings(positions + self.first_position)
        return embeddings.dropout(embeddings.LayerNorm(hidden))

    def blocks(self, hidden: Tensor, layout: Layout) -> Tensor:
        """[T, width] in and out."""
        return self._run_layers(slice(None), hidden, layout)

    def _packing(self, mask: Tensor, places: Tensor | None, tokens: Tensor | None = None) -> Packing:
        return Packing.of(mask, places)

    def _embedded(self, tokens: Tensor, packing: Packing) -> Tensor:
        return self.embed(self.words(packing.flat(tokens)), packing.positions())

    def _run_layers(self, span: slice, hidden: Tensor, layout: Layout) -> Tensor:
        for layer in list(self.backbone.encoder.layer)[span]:
            hidden = self.run_block(run_layer, layer, hidden, layout)
        return hidden

    def _pooled_above(self, blocks: int, hidden: Tensor, packing: Packing) -> Tensor:
        hidden = self._run_layers(slice(blocks, None), hidden, packing)
        return pool(packing.by_item(hidden), packing.mask, self.pooling)


def pool(hidden: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
    """[B, L, width] to [B, width], over the real tokens."""
    hidden = hidden.float()
    match pooling:
        case "mean":
            return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        case "first":
            return hidden[:, 0]
        case "last":
            return hidden[torch.arange(hidden.shape[0], device=hidden.device), mask.sum(1) - 1]
        case "max":
            return hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)


def _described_backbone(description: TextDescription) -> Any:
    return create_text_backbone(transformers.AutoConfig.for_model(**description.config), None)


def create_text_backbone(architecture: Any, source: str | None) -> Any:
    if architecture.model_type == SIGLIP_TEXT:  # AutoModel does not list it
        model_class = transformers.SiglipTextModel
    else:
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
