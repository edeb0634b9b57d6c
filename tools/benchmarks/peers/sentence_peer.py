"""sentence-transformers' trainer on a CLIPModel folder, as that library's guide sets it up. It runs as a process."""

import json
import sys
from pathlib import Path

from tools.benchmarks.peers.peer import save_vectors
from tools.benchmarks.shared.tracks import BATCH_SIZE, read_pairs

COMMAND = [sys.executable, "-m", "tools.benchmarks.peers.sentence_peer"]


def train(start: str, table: Path, out: Path, scale: float, **arguments) -> None:
    """One epoch of the cached loss in both directions, as CLIP's own loss has them. `arguments` are the trainer's."""
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer(start, device="cpu")
    images, captions = zip(*read_pairs(table), strict=True)
    loss = CachedMultipleNegativesRankingLoss(
        model,
        scale=scale,
        mini_batch_size=BATCH_SIZE,
        directions=("query_to_doc", "doc_to_query"),
        partition_mode="per_direction",
    )
    settings = SentenceTransformerTrainingArguments(
        output_dir=str(out),
        num_train_epochs=1,
        warmup_steps=0.1,
        batch_sampler="no_duplicates",  # a title that repeats in a batch would be its own wrong answer
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **arguments,
    )
    pairs = Dataset.from_dict({"caption": captions, "image": images})
    SentenceTransformerTrainer(model=model, args=settings, train_dataset=pairs, loss=loss).train()
    model.save(str(out / "model"), create_model_card=False)


def embed(run: Path, table: Path, out: Path) -> None:
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(run / "model"), device="cpu")

    def encode(items):
        return model.encode(items, convert_to_tensor=True, normalize_embeddings=True)

    save_vectors(table, {"image": lambda paths: encode([Image.open(path) for path in paths]), "text": encode}, out)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", start, table, out, arguments]:
            train(start, Path(table), Path(out), **json.loads(arguments))
        case ["embed", run, table, out]:
            embed(Path(run), Path(table), Path(out))
        case _:
            raise SystemExit("this script is run by the benchmarks")
