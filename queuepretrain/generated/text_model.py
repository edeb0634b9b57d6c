"""A small RoBERTa folder with a tokenizer learned from given texts, for training without any download."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, processors
from transformers import PreTrainedTokenizerFast, RobertaConfig

SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}  # ids 0 to 3


def write_blank_text_model(folder: Path, texts: Iterable[str], width: int = 192, layers: int = 2) -> Path:
    learned = ByteLevelBPETokenizer()
    learned.train_from_iterator(texts, 1000, show_progress=False, special_tokens=list(SPECIAL_TOKENS.values()))
    learned.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=learned._tokenizer, **SPECIAL_TOKENS).save_pretrained(folder)
    RobertaConfig(
        vocab_size=learned.get_vocab_size(),
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
        max_position_embeddings=130,
        type_vocab_size=1,
    ).save_pretrained(folder)
    return folder
