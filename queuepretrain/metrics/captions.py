"""BLEU-4, ROUGE-L and CIDEr-D, by the COCO caption scorers."""

import re
from collections.abc import Sequence

from queuepretrain.extras import require


def caption_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """BLEU and ROUGE run from 0 to 1, and CIDEr from 0 to 10."""
    bleu, rouge, cider = (require(f"pycocoevalcap.{name}.{name}", "captions") for name in ("bleu", "rouge", "cider"))
    ours = {row: [_words(caption)] for row, caption in enumerate(captions)}
    truth = {row: list(map(_words, texts)) for row, texts in enumerate(references)}
    return {
        "bleu4": float(bleu.Bleu(4).compute_score(truth, ours, verbose=0)[0][3]),
        "rouge_l": float(rouge.Rouge().compute_score(truth, ours)[0]),
        "cider": float(cider.Cider().compute_score(truth, ours)[0]),
    }


def _words(text: str) -> str:
    """Lower case and no punctuation, in place of the scorers' Java tokenizer."""
    return " ".join(re.findall(r"\w+(?:-\w+)*", text.lower())) or "_"
