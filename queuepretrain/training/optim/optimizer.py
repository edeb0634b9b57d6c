"""One optimiser for every run: it clips, skips non-finite steps, and gives each kind of parameter its own rule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.optim.muon import muon_update

BETAS = (0.9, 0.98)
EPSILON = 1e-8

Group = dict[str, Any]  # torch's parameter group, with a `rule`


class Rows(NamedTuple):
    """A word table's gradient."""

    ids: Tensor  # [T]
    grad: Tensor  # [T, width], with each id's sum in one row
    owner: Tensor  # [T], that row's index
    is_read: Tensor | bool  # [T]


def parameter_groups(
    module: nn.Module, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, muon: bool = False
) -> list[Group]:
    """Sort `parameters` of `module` by rule. Only the weights of linear and convolutional layers decay."""
    layers = list(module.modules())
    tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding) and layer.sparse}
    tables |= {table for layer in layers if isinstance(layer, Tower) for table in layer.row_tables()}
    matrices = {layer.weight for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)}
    groups = defaultdict(list)
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        if parameter in matrices:
            groups["muon" if muon and parameter.ndim == 2 else "adamw", weight_decay].append(parameter)
        else:
            groups["rows" if parameter in tables else "adamw", 0.0].append(parameter)
    return [{"params": members, "rule": rule, "lr": lr, "weight_decay": wd} for (rule, wd), members in groups.items()]


class TowerOptimizer(torch.optim.Optimizer):
    """Rules: `adamw` (fused), `muon`, and `rows` for sparse word tables. A step never waits for the GPU."""

    _step_supports_amp_scaling = True  # GradScaler then hands over `grad_scale` and leaves the skipping to us

    def __init__(self, groups: list[Group], clip: float, batch_size: int = 32) -> None:
        super().__init__(groups, {"rule": "adamw", "weight_decay": 0.0, "batch_size": batch_size})
        self.clip = clip
        self.grad_norm = torch.zeros(())
        self.skipped = torch.zeros((), dtype=torch.bool)  # whether the last step was refused

    @contextmanager
    def at_rates(self, rates: Tensor) -> Iterator[None]:
        """With each group's learning rate read from the device, since a CUDA graph would keep a number for good."""
        groups = self.param_groups
        self.param_groups = [group | {"lr": rate} for group, rate in zip(groups, rates, strict=True)]
        try:
            yield
        finally:
            self.param_groups = groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        live = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        if not any(live):  # a graph has taken this step
            return
        tables = [p for group, ps in zip(self.param_groups, live, strict=True) if group["rule"] == "rows" for p in ps]
        rows = {p: _sum_repeated_rows(p.grad) if p.grad.is_sparse else _every_row(p.grad) for p in tables}
        grads = [rows[p].grad if p in rows else p.grad for members in live for p in members]
        norm = torch.nn.utils.get_total_norm(grads)
        loss_scale = getattr(self, "grad_scale", None)
        loss_scale = 1.0 if loss_scale is None else loss_scale
        self.grad_norm, self.skipped = norm / loss_scale, ~norm.isfinite()
        divisor = (self.grad_norm / self.clip).clamp(min=1) * loss_scale
        for group, members in zip(self.param_groups, live, strict=True):
            match group["rule"]:
                case "adamw":
                    self._adamw(group, members, divisor)
                case "rows":
                    for table in members:
                        self._rows(group, table, rows[table], divisor)
                case "muon":
                    for shape in {matrix.shape for matrix in members}:
                        stack = [matrix for matrix in members if matrix.shape == shape]
                        muon_update(group, stack, self.state[stack[0]], divisor, self.skipped)

    def _adamw(self, group: Group, members: list[Tensor], divisor: Tensor) -> None:
        for p in members:
            if not self.state[p]:
                self.state[p].update(mean=torch.zeros_like(p), square=torch.zeros_like(p), count=p.new_zeros(()))
        means, squares, counts = ([self.state[p][key] for p in members] for key in ("mean", "square", "count"))
        grads: list[Any] = [p.grad for p in members]
        scaling: dict[str, Any] = {"grad_scale": divisor, "found_inf": self.skipped.float()}
        if divisor.is_mps and members:  # its fused kernel cannot be relied on to heed those two
            if self.skipped:
                return
            torch._foreach_div_(grads, divisor)
            scaling = {}
        adamw(
            members, grads, means, squares, [], counts, fused=True, **scaling, amsgrad=False, maximize=False,
            beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, lr=group["lr"], weight_decay=group["weight_decay"],
        )  # fmt: skip

    def _rows(self, group: Group, table: Tensor, rows: Rows, divisor: Tensor) -> None:
        """Adam with one second moment a row and no first: the state is 2 V numbers, and unread rows cost nothing."""
        state = self.state[table]
        if not state:
            state.update(square=table.new_zeros(len(table)), count=table.new_zeros(len(table)))
        ids, grad = rows.ids, rows.grad.div_(divisor).masked_fill_(self.skipped, 0)
        taken = (~self.skipped & rows.is_read).float()
        count = state["count"][ids] + taken
        square = state["square"][ids].lerp_(grad.square().mean(1)[rows.owner], taken * (1 - BETAS[1]))
        state["count"][ids], state["square"][ids] = count, square  # repeats write the same value
        size = (square / (1 - BETAS[1] ** count.clamp(min=1))).sqrt_().add_(EPSILON)
        table.index_add_(0, ids, grad.div_(size[:, None]).mul_(-group["lr"]))


def _every_row(grad: Tensor) -> Rows:
    """For a dense gradient. Picking out the rows that were read would wait for the GPU."""
    ids = torch.arange(len(grad), device=grad.device)
    return Rows(ids, grad, ids, grad.any(1))


def _sum_repeated_rows(grad: Tensor) -> Rows:
    """`coalesce` at a fixed shape."""
    ids, values = grad._indices()[0], grad._values()
    ordered, order = ids.sort(stable=True)
    owner = order[torch.searchsorted(ordered, ids.contiguous())]
    return Rows(ids, torch.zeros_like(values).index_add_(0, owner, values), owner, True)
