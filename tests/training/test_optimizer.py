import copy

import pytest
import torch
from torch import nn

from queuepretrain.training.module import lr_share
from queuepretrain.training.optim.optimizer import BETAS, TowerOptimizer, parameter_groups

IDS = torch.tensor([1, 4, 4, 2, 4])


def network_and_optimizer(muon=False, sparse=True):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(9, 6, sparse=sparse), nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 6))
    return network, TowerOptimizer(parameter_groups(network, network.parameters(), 0.01, 0.1, muon), clip=0.5)


def step(network, optimizer, factor=1.0):
    optimizer.zero_grad()
    (network(IDS).square().sum() * factor).backward()
    optimizer.step()


def test_the_dense_rule_is_clipped_adamw():
    network, optimizer = network_and_optimizer(sparse=False)
    twin = copy.deepcopy(network)
    matrices = [twin[1].weight, twin[3].weight]
    rest = [p for p in twin.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, 0.01, BETAS)
    reference.register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(twin.parameters(), 0.5), None)[1])
    for _ in range(3):
        step(network, optimizer)
        step(twin, reference)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_only_the_rows_that_were_read_move_and_repeats_count_once():
    (network, optimizer), (dense, dense_optimizer) = network_and_optimizer(), network_and_optimizer(sparse=False)
    before = network[0].weight.detach().clone()
    step(network, optimizer)
    step(dense, dense_optimizer)
    torch.testing.assert_close(optimizer.grad_norm, dense_optimizer.grad_norm)
    gradient = dense[0].weight.grad
    expected = -0.01 * gradient / (gradient.square().mean(1, keepdim=True).sqrt() + 1e-8)
    torch.testing.assert_close(network[0].weight - before, expected)


def test_a_dense_word_table_takes_the_sparse_ones_steps():
    """As it has under DDP. The rows that one step reads rest in the next."""
    results = []
    for sparse in (True, False):
        network, optimizer = network_and_optimizer()
        network[0].sparse = sparse
        for ids, factor in ((IDS, 1), (IDS[:1] + 6, 1), (IDS, torch.nan), (IDS, 1)):
            optimizer.zero_grad()
            (network(ids).square().sum() * factor).backward()
            optimizer.step()
        results.append((network.state_dict(), optimizer.state[network[0].weight]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("muon", [False, True])
def test_the_route_for_apples_gpu_takes_the_same_steps(muon, monkeypatch):
    results = []
    for is_mps in (False, True):
        monkeypatch.setattr(torch.Tensor, "is_mps", is_mps)
        network, optimizer = network_and_optimizer(muon)
        for factor in (1, torch.nan, 1):
            step(network, optimizer, factor)
        results.append(network.state_dict())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("muon", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_nan_step_changes_no_weight_and_poisons_no_state(muon, first):
    network, optimizer = network_and_optimizer(muon)
    if not first:
        step(network, optimizer)
    before = copy.deepcopy(network.state_dict())
    step(network, optimizer, torch.nan)
    assert optimizer.skipped
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    for _ in range(3):
        step(network, optimizer)
    assert all(p.isfinite().all() and not torch.equal(p, before[name]) for name, p in network.named_parameters())


@pytest.mark.parametrize("muon", [False, True])
def test_loss_scaling_is_undone(muon):
    (plain, plain_optimizer), (scaled, optimizer) = network_and_optimizer(muon), network_and_optimizer(muon)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(2):
        step(plain, plain_optimizer)
        optimizer.zero_grad()
        scaler.scale(scaled(IDS).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())
    torch.testing.assert_close(optimizer.grad_norm, plain_optimizer.grad_norm)


@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "gpu's route"])
@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_muon_steps_along_the_orthogonalised_momentum(shape, is_cpu, monkeypatch):
    """Also between renewals of its whitening matrix. The gradients' own singular values span a factor of ten."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    layer = nn.Linear(*shape[::-1], bias=False)
    optimizer = TowerOptimizer(parameter_groups(layer, layer.parameters(), 0.01, 0.0, muon=True), clip=1e9)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    signal, momentum = left * torch.logspace(0, -1, 16) @ right, torch.zeros(shape)
    for _ in range(15):
        before, layer.weight.grad = layer.weight.detach().clone(), signal + 0.005 * torch.randn(shape)
        momentum = 0.9 * momentum + 0.1 * layer.weight.grad
        left, _, right = torch.linalg.svd(0.1 * layer.weight.grad + 0.9 * momentum, full_matrices=False)
        optimizer.step()
        update = before - layer.weight.detach()
        sizes = torch.linalg.svdvals(update)
        assert sizes.max() / sizes.min() < (1.6 if is_cpu else 1.8)  # five iterations leave them from 0.68 to 1.2
        assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), 0) > 0.98
        assert update.square().mean().sqrt() == pytest.approx(0.01 * 0.6, rel=0.01)
    torch.testing.assert_close(optimizer.state[layer.weight]["momentum"][0], momentum)


def test_muon_goes_on_when_a_run_moves_between_a_gpu_and_a_cpu(monkeypatch):
    network, optimizer = network_and_optimizer(muon=True)
    for is_cpu, factor in [(False, 1)] * 6 + [(False, torch.nan), (True, 1), (False, 1)]:
        monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
        before = network[1].weight.detach().clone()
        step(network, optimizer, factor)
        moved = (network[1].weight - before).square().mean().sqrt().item()
        assert moved == pytest.approx(0.01 * 0.6 if factor == 1 else 0, rel=0.05)


def test_the_schedule_rises_then_falls_and_wastes_no_step():
    assert [lr_share(step, 6, 0.34) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert lr_share(0, 1, 0.1) == 1
