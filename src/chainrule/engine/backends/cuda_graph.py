"""Capturing steps as a CUDA graph."""

from functools import cache
from typing import Any

import torch
from torch import nn

from chainrule.engine.backends.check import Play, undone


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


class Graphs:
    """The graphs of one stack. They share a memory pool, since a step leaves results only in the state.

    A graph that is refused stays here too. Destroying one frees cuBLAS's workspace for its stream, which
    the others still write to (PyTorch issue 193402).
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._pool: Any = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, play: Play) -> Play:
        stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # also returns to the main stream after a capture that fails
            with undone(self._module):  # libraries set up workspaces on first use, which no graph can hold
                play()
            with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                play()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay
