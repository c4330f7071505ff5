"""A network with its loss: from prepared rows to scores."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from chainrule.config.schema import Config
from chainrule.nn import Mode, noise
from chainrule.nn.architectures import build_network
from chainrule.nn.axes import per_run
from chainrule.nn.objective import build_loss
from chainrule.problem import Problem
from chainrule.runs.checkpoint import Checkpoint

# Evaluation takes rows in chunks whose widest layer has about this many values: on a CPU they stay in cache.
CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}


def as_columns(rows: Tensor) -> Tensor:
    """(S, B, ...) → (S, ..., B)"""
    return rows.movedim(1, -1)


class Predictor(nn.Module):
    pixel_scale: Tensor
    pixel_shift: Tensor
    streams: Tensor

    def __init__(self, configs: Sequence[Config], problem: Problem) -> None:
        super().__init__()
        precision = configs[0].trainer.precision
        dtype = torch.float64 if precision == 64 else torch.float32
        self.problem, self.runs, self.mixed = problem, len(configs), precision == "bf16-mixed"
        self.network = build_network(configs, problem, dtype)
        self.loss = build_loss(configs[0], problem)
        self.register_buffer(
            "pixel_scale", torch.tensor([problem.pixel_scale], dtype=dtype), persistent=False
        )
        self.register_buffer(
            "pixel_shift", torch.tensor([problem.pixel_shift], dtype=dtype), persistent=False
        )
        # Neighbours with one seed share a stream of batches and noise. Every stream serves equally many.
        seeds = [config.seed for config in configs]
        changes = [run for run in range(1, len(seeds)) if seeds[run] != seeds[run - 1]]
        self.register_buffer(
            "streams", noise.seed_keys(seeds[:: math.gcd(len(seeds), *changes)]), persistent=False
        )

    @classmethod
    def of(cls, checkpoints: Sequence[Checkpoint]) -> Self:
        """Stored runs of one architecture, on the CPU."""
        predictor = cls([checkpoint.config for checkpoint in checkpoints], checkpoints[0].problem)
        predictor.load_runs([checkpoint.weights for checkpoint in checkpoints])
        return predictor

    def load_runs(self, weights: Sequence[dict[str, Tensor]]) -> None:
        self.network.load_state_dict(
            {name: torch.stack([run[name] for run in weights]) for name in weights[0]}
        )

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, the loss and the metrics."""
        return self.pixel_scale.dtype

    @property
    def chunk_rows(self) -> int:
        learning = self.network.layers[self.network.first_learner :]
        widest = max((math.prod(layer.shape) + layer.workspace for _, layer in learning), default=1)
        per_row = self.runs * widest + math.prod(self.problem.input_shape)
        return max(32, CHUNK_VALUES.get(self.streams.device.type, 2**21) // per_row // 16 * 16)

    def features(self, rows: Tensor) -> Tensor:
        """(S, B, *shape) prepared rows, or the bytes of images → the network's input, (S, *shape, B)."""
        if rows.dtype == torch.uint8 and self.problem.pixel_scale:
            shift, scale = (per_run(values[None], rows) for values in (self.pixel_shift, self.pixel_scale))
            rows = torch.addcmul(shift, rows.to(self.dtype), scale)
        return as_columns(rows.to(torch.bfloat16 if self.mixed else self.dtype))

    @torch.no_grad()
    def scores(self, rows: Tensor) -> Tensor:
        """(B, *shape) rows → (R, outputs, B)"""
        chunks = rows[None].split(self.chunk_rows, dim=1)
        scores = [self.network.forward(self.features(chunk), Mode())[0] for chunk in chunks]
        return (torch.cat(scores, dim=-1) if len(scores) > 1 else scores[0]).to(self.dtype)

    def forward(self, rows: Tensor) -> Tensor:
        return self.scores(rows)
