"""open_clip's largest batch, by the search and the budget of `train.memory_gb`. It runs as a process of its own."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from queuepretrain.models.hardware import autocast, choose_dtype
from queuepretrain.training.pairs import batch_finder
from tools.benchmarks.shared.tracks import read_pairs


def trial_steps(folder: Path, table: Path, device: torch.device) -> Callable[[int], None]:
    """A function that takes two of its training steps at a batch size, on the longest captions."""
    import open_clip

    model, _, _ = open_clip.create_model_and_transforms(f"local-dir:{folder}", pretrained_text=False, device=device)
    tokenizer, loss = open_clip.get_tokenizer(f"local-dir:{folder}"), open_clip.ClipLoss()
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    longest = tokenizer([max((text for _, text in read_pairs(table)), key=len)])
    longest = longest[:, : int((longest != tokenizer.tokenizer.pad_token_id).sum())].to(device)

    def train(size: int) -> None:
        images = torch.randn(size, 3, *model.visual.image_size, device=device)
        for _ in range(2):
            optimizer.zero_grad()
            with autocast(device, choose_dtype("auto", device)):
                vectors = model.encode_image(images, True), model.encode_text(longest.repeat(size, 1), True)
                total = loss(*vectors, model.logit_scale.exp())
            total.backward()
            optimizer.step()

    return train


def main(folder: str, table: str, device: str, gigabytes: str) -> int:
    """On a CPU, one trial at the smallest batch."""
    logging.disable(logging.WARNING)  # that the weights are random
    train = trial_steps(Path(folder), Path(table), torch.device(device))
    if device == "cpu":
        train(batch_finder.BATCH_MULTIPLE)
        return batch_finder.BATCH_MULTIPLE
    fits = partial(batch_finder.fits_within, batch_finder.memory_budget(float(gigabytes)), train)
    return batch_finder.largest_fitting(fits, batch_finder.MAX_BATCH)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
