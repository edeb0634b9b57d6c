"""open_clip, set up for a track. It runs as a process for the parts that import it, so that the caller stays small."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tools.benchmarks.shared.machine import this_machine
from tools.benchmarks.shared.tracks import BATCH_SIZE, Track, read_pairs

COMMAND = [sys.executable, "-m", "tools.benchmarks.peers.peer"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@dataclass(frozen=True)
class Recipe:
    flags: str
    tuned: bool = True  # per-batch padding and no dropout
    device: str = "cpu"
    batch_size: int = BATCH_SIZE
    epochs: int | None = None  # default: the track's budget

    @property
    def environment(self) -> dict[str, str]:
        """On a CPU, unfused attention is the faster in bf16, for the peer as for us."""
        return {"TIMM_FUSED_ATTN": "0"} if self.tuned and "amp_bf16" in self.flags and self.device == "cpu" else {}


def write_model_folder(track: Track, folder: Path, tuned: bool, eager: bool) -> Path:
    from transformers import AutoConfig, AutoTokenizer

    AutoTokenizer.from_pretrained(track.text_model).save_pretrained(folder)
    AutoConfig.from_pretrained(track.text_model, **track.text_options).save_pretrained(folder)
    vision = {
        "timm_model_name": track.image_model,
        "timm_pool": "token",
        "timm_proj": "linear",
        "image_size": track.image_size,
        "timm_model_kwargs": {"img_size": track.image_size, **track.image_options},
    }
    text = {
        "hf_model_name": track.text_model,
        "hf_tokenizer_name": track.text_model,
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
        "variable_text": tuned,
        "hf_model_config": {**track.text_options, **(NO_DROPOUT if tuned else {})},
    }
    if eager:
        text["hf_model_config"]["_attn_implementation"] = "eager"
    config = {"model_cfg": {"embed_dim": track.embed_dim, "vision_cfg": vision, "text_cfg": text}}
    if track.decoder:
        whole, upper = AutoConfig.from_pretrained(folder), track.decoder["layers"]
        width, heads = whole.hidden_size, whole.num_attention_heads
        vision |= {"output_tokens": True, "attentional_pool": "cascade", "attn_pooler_heads": 6}
        vision["attn_pooler_queries"] = track.decoder["queries"]
        text |= {"output_tokens": True, "width": width, "vocab_size": whole.vocab_size, "pad_id": whole.pad_token_id}
        text["hf_model_config"] |= {"is_decoder": True, "num_hidden_layers": whole.num_hidden_layers - upper}
        decoder = {"context_length": 77, "width": width, "heads": heads, "layers": upper}
        config["model_cfg"] |= {"embed_dim": width, "multimodal_cfg": decoder, "custom_text": True}
    if track.pretrained:
        config["preprocess_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3}  # what the ViT was trained with
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


def train_command(track: Track, model: Path, table: Path, out: Path, seed: int, recipe: Recipe) -> list[str]:
    """The peer's own training command; it leaves `checkpoint_of(out)`."""
    epochs = recipe.epochs or max(1, round(track.pairs / len(read_pairs(table))))
    # The command has no flag for a random text tower, so the scratch track passes the factory's own argument.
    launch = (
        "import functools, sys, open_clip_train.main as m;"
        "m.create_model_and_transforms = functools.partial("
        f"m.create_model_and_transforms, pretrained_text={track.pretrained});"
        "from tools.benchmarks.peers import peer; peer.one_mlp_a_layer();"
        f"peer.set_muon_dtype(native_bf16={'amp_bf16' in recipe.flags});"
        "m.main(sys.argv[1:])"
    )
    flags = train_flags(model, table, out, seed, replace(recipe, epochs=epochs), track.pairs // BATCH_SIZE // 10)
    return [sys.executable, "-c", launch, *(["--pretrained-image"] if track.pretrained else []), *flags]


def train_flags(model: Path, table: Path, out: Path, seed: int, recipe: Recipe, warmup: int) -> list[str]:
    """With no validation, and one checkpoint at the end."""
    epochs, log_every = str(recipe.epochs), str(this_machine().log_every)
    return [
        "--model", f"local-dir:{model}", "--device", recipe.device,
        "--train-data", str(table), "--dataset-type", "csv", "--csv-separator", ",",
        "--csv-img-key", "image", "--csv-caption-key", "caption",
        "--batch-size", str(recipe.batch_size), "--epochs", epochs, "--save-frequency", epochs,
        "--warmup", str(warmup), "--seed", str(seed),
        "--log-every-n-steps", log_every, "--log-metric-every-n-steps", log_every,
        "--logs", str(out.parent), "--name", out.name, *recipe.flags.split(),
    ]  # fmt: skip


def one_mlp_a_layer() -> None:
    """open_clip's CoCa has a second MLP in each upper layer. Ours has none, so it is taken out of the peer's work."""
    import torch
    from open_clip.transformer import MultimodalTransformer

    class Nothing(torch.nn.Module):
        def forward(self, tokens):
            return 0

    def without(decoder, *args, **kwargs):
        build(decoder, *args, **kwargs)
        for block in decoder.cross_attn:
            block.ln_2, block.mlp = torch.nn.Identity(), Nothing()

    build, MultimodalTransformer.__init__ = MultimodalTransformer.__init__, without


def set_muon_dtype(native_bf16: bool) -> None:
    """timm's Muon always works in bf16, which is many times slower where it is emulated."""
    import torch
    from timm.optim import muon

    if not native_bf16:
        muon.zeropower_via_newtonschulz = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)


def checkpoint_of(out: Path) -> Path:
    return max((out / "checkpoints").glob("epoch_*.pt"), key=lambda path: path.stat().st_mtime)


def embed(folder: Path, checkpoint: Path | None, table: Path, out: Path) -> None:
    """The loop of open_clip's README, tuned by hand: it trims each batch's padding, and uses bf16 where native."""
    import open_clip
    import torch
    from PIL import Image

    name, device = f"local-dir:{folder}", "cuda" if torch.cuda.is_available() else "cpu"
    model, _, preprocess = open_clip.create_model_and_transforms(name, pretrained_text=False, device=device)
    if checkpoint:
        open_clip.load_checkpoint(model, str(checkpoint))
    model.eval()
    tokenizer = open_clip.get_tokenizer(name)
    special = tokenizer.tokenizer  # CLIP pads with its end token

    def encode_images(paths):
        return model.encode_image(
            torch.stack([preprocess(Image.open(path)) for path in paths]).to(device), normalize=True
        )

    def encode_texts(texts):
        tokens = tokenizer(texts)
        longest = (tokens != special.pad_token_id).sum(1).max() + (special.pad_token_id == special.eos_token_id)
        return model.encode_text(tokens[:, :longest].to(device), normalize=True)

    half = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=half):
        save_vectors(table, {"image": encode_images, "text": encode_texts}, out)


def save_vectors(table: Path, encoders: dict[str, Callable], out: Path) -> None:
    """A vector for each row, as the scorer takes them. What repeats is encoded once."""
    import numpy as np
    import torch

    arrays, columns = {}, dict(zip(("image", "text"), zip(*read_pairs(table), strict=True), strict=True))
    for side, encode in encoders.items():
        place = {item: index for index, item in enumerate(dict.fromkeys(columns[side]))}
        items = list(place)
        vectors = torch.cat([encode(items[i : i + 64]).float() for i in range(0, len(items), 64)])
        arrays[side] = vectors.cpu().numpy()[[place[item] for item in columns[side]]]
    np.savez(out, **arrays)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["folder", track, folder, tuned, eager]:
            write_model_folder(Track(**json.loads(track)), Path(folder), tuned == "True", eager == "True")
        case ["embed", run, table, out]:
            embed(Path(run, "model"), checkpoint_of(Path(run)), Path(table), Path(out))
        case ["embed_export", folder, table, out]:
            embed(Path(folder), None, Path(table), Path(out))
        case _:
            raise SystemExit("this script is run by the benchmarks")
