"""Tables of which tensors of another library are which of ours. One table serves import and export."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

PARTS = ("weight", "bias")


class Link(NamedTuple):
    """The same numbers under two sets of names. Several tensors on one side are stacked by rows on the other."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    extra_axes: int = 0  # of length 1, ahead of ours
    is_transposed: bool = False

    def imported(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        whole = _stacked([read(name) for name in self.theirs])
        if self.is_transposed:
            whole = whole.T.contiguous()
        return _divided(whole[(None,) * self.extra_axes], self.ours)

    def exported(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        whole = _stacked([weights[name] for name in self.ours])[(0,) * self.extra_axes]
        return _divided(whole.T if self.is_transposed else whole, self.theirs)


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _divided(whole: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Into a query, a key and a value; of two names, the second holds both the key and the value."""
    if len(names) == 1:
        return {names[0]: whole}
    third = len(whole) // 3
    return dict(zip(names, whole.tensor_split([third, 2 * third][: len(names) - 1]), strict=True))


def tensor(ours: str, theirs: str, extra_axes: int = 0, is_transposed: bool = False) -> list[Link]:
    return [Link((ours,), (theirs,), extra_axes, is_transposed)]


def layers(table: Mapping[str, str], parts: Iterable[str] = PARTS) -> list[Link]:
    """The weight and bias of each layer. Spaces divide stacked layers; a name that ends in _ takes no dot."""

    def named(stems: str, part: str) -> tuple[str, ...]:
        return tuple(stem + part if stem.endswith("_") else f"{stem}.{part}" for stem in stems.split())

    return [Link(named(ours, part), named(theirs, part)) for ours, theirs in table.items() for part in parts]


def under(ours: str, theirs: str, links: Iterable[Link]) -> list[Link]:
    """`links` with a prefix on each side."""
    return [
        link._replace(ours=tuple(ours + n for n in link.ours), theirs=tuple(theirs + n for n in link.theirs))
        for link in links
    ]


def blocks(ours: str, theirs: str, depth: int, links: list[Link]) -> list[Link]:
    return [link for index in range(depth) for link in under(f"{ours}.{index}.", f"{theirs}.{index}.", links)]


def unchanged(ours: str, theirs: str, names: Iterable[str]) -> list[Link]:
    """For each of `names` that starts with the prefix `theirs`."""
    return [Link((ours + name.removeprefix(theirs),), (name,)) for name in names if name.startswith(theirs)]


def exported(links: Iterable[Link], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for link in links for name, value in link.exported(weights).items()}
