"""CUDA graphs, simulated on a CPU: a recording computes nothing, and a replay runs its operations and no Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_of(tree):
    """A sparse one counts as its indices and its values."""
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    parts = [(tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,) for tensor in tensors]
    return [part.detach() for some in parts for part in some]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func is not torch.ops.aten._local_scalar_dense.default, "a recording has no values to read"
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]
        written += ["running_mean", "running_var"]  # batch norm does not declare them
        for tensor in tensors_of([given.get(name) for name in written]):
            self.overwritten.append((tensor, tensor.clone()))
        outputs = func(*args, **kwargs)
        self.operations.append((func, args, kwargs, tensors_of(outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, places in self.operations:
                for place, tensor in zip(places, tensors_of(func(*args, **kwargs)), strict=True):
                    place.copy_(tensor)


@contextmanager
def recording(graph, *_, **__):
    with torch.random.fork_rng([]), graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)


def install(monkeypatch, free_bytes=2**33):
    """For a card of which a step takes 1 GB."""
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": recording,
        "graph_pool_handle": lambda: None,
        "mem_get_info": lambda: (free_bytes, 2**34),
        "memory_reserved": lambda: 2**30,
        "get_per_process_memory_fraction": lambda: 1.0,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # Muon's route for a CPU counts its steps on the host
