"""`train.memory_gb`, with the GPU's allocator played by a count of bytes."""

import pytest
import torch

import queuepretrain as qp
from queuepretrain.data.splits import read_splits
from queuepretrain.training.pairs import batch_finder
from queuepretrain.training.pairs.batch_finder import Trial, largest_fitting
from queuepretrain.training.pairs.warm_start import IndexedSample
from queuepretrain.training.teacher import stand_in
from queuepretrain.training.terms.teacher import TeacherTerm


def trial_of(settings):
    config = qp.pretrain_config("micro", **settings)
    return Trial(config, read_splits(config), torch.device("cpu"))


@pytest.mark.parametrize(("largest", "limit", "found"), [(100, 4096, 96), (7, 4096, 0), (999, 50, 48), (8, 4096, 8)])
def test_the_batch_search(largest, limit, found):
    assert largest_fitting(lambda size: size <= largest, limit) == found


def test_a_trial_takes_real_steps_at_the_size_asked_against_a_full_queue(small, monkeypatch):
    shapes, negatives = [], qp.FeatureQueue.negatives

    def noting(*arguments):
        features, excluded = negatives(*arguments)
        shapes.append(tuple(excluded.shape))
        return features, excluded

    monkeypatch.setattr(qp.FeatureQueue, "negatives", noting)
    trial = trial_of(small | {"queue.size": 512})
    trial.eager(24)
    assert shapes == [(24, 512), (24, 512)]
    assert trial.optimizer.state and not trial.optimizer.skipped


@pytest.mark.parametrize("changes", [{}, {"image.flip": True}, {"data.cache_mb": 0}, {"text.freeze": 1}], ids=str)
def test_a_trial_holds_room_for_the_features_that_the_run_will_cache(small, changes):
    trial = trial_of(small | {"image.freeze": "all", "text.freeze": "all"} | changes)
    module = trial.module
    kept = IndexedSample(module.config, module.encoder, trial.data).encode_frozen(99, module.constant_sides)
    assert trial.cached_features.nbytes == sum(features.nbytes for features in kept.values())
    assert len(kept) == (0 if "data.cache_mb" in changes else 2 - len(changes))


@pytest.mark.parametrize("has_pairs", [False, True])
def test_a_trial_has_a_teachers_losses_and_its_uncaptioned_images(small, scenes, monkeypatch, has_pairs):
    seen, forward = [], TeacherTerm.forward

    def noting(term, encoder, features, batch):
        losses, figures = forward(term, encoder, features, batch)
        seen.append((len(batch["teacher_images"]), len(term.image_bank.queue), sorted(losses)))
        return losses, figures

    monkeypatch.setattr(TeacherTerm, "forward", noting)
    monkeypatch.setattr(stand_in, "WIDEST", 24)
    data = {"data.sources.more.path": scenes / "val"} if has_pairs else {"data.train": scenes / "train"}
    teacher = {"model": "some/teacher", "queue_size": 256}
    trial = trial_of(small | data | {"data.val": None, "teacher": teacher})
    trial.eager(24)
    assert trial.data.uncaptioned and seen == [(24, 256, ["teacher"])] * 2


@pytest.mark.parametrize(("compiled", "found"), [(False, 112), (True, 72)])
def test_the_pools_of_cuda_graphs_are_measured_too(small, monkeypatch, compiled, found):
    peaks = []  # a pair takes 8 MB, and 12 in a graph
    monkeypatch.setattr(batch_finder, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(batch_finder, "_forget_gpu_memory", lambda: None)
    monkeypatch.setattr(Trial, "__init__", lambda *_: None)
    monkeypatch.setattr(Trial, "eager", lambda _, size: peaks.append(8 * size))
    monkeypatch.setattr(Trial, "compiled", lambda _, size: peaks.append(12 * size))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peaks[-1] * 2**20)
    config = qp.pretrain_config("micro", **small | {"train.memory_gb": 1, "train.compile": compiled})
    assert batch_finder.largest_batch(config, read_splits(config)) == found
