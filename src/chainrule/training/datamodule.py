"""A stack's data sets, one or one for each fold. They stay on the device, and batches are taken by index."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from chainrule.data import Dataset, Split
from chainrule.engine.runner import Rows


@dataclass(frozen=True)
class Block:
    """Consecutive mini-batches of an epoch. A Lightning step costs more than ours, so it takes many."""

    rows: Rows
    batch_size: int
    first: int
    stop: int

    @property
    def batches(self) -> int:
        """In the whole epoch."""
        return math.ceil(max(self.rows.counts) / self.batch_size)


@dataclass
class Scored:
    """Rows to score, as (data sets, rows, ...). A data set with fewer is padded with rows of no weight."""

    x: Tensor
    y: Tensor
    weights: Tensor | None

    def rows(self, span: slice) -> "Scored":
        weights = None if self.weights is None else self.weights[:, span]
        return Scored(self.x[:, span], self.y[:, span], weights)


class Loader:
    """Batches that are ready. Lightning would take a bare list for several loaders."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class StackData(LightningDataModule):
    def __init__(
        self, datasets: Sequence[Dataset], batch_size: int, block_steps: int = 256, score_rows: int = 4096
    ) -> None:
        super().__init__()
        self.datasets, self.batch_size = datasets, batch_size
        self.block_steps, self.score_rows = block_steps, score_rows

    def _padded(self, splits: Sequence[Split]) -> Scored:
        assert self.trainer
        device, parts = self.trainer.strategy.root_device, []
        is_even = all(split.weights is None and len(split) == len(splits[0]) for split in splits)
        for name in ("x", "y") if is_even else ("x", "y", "weights"):
            arrays = ((getattr(split, name), len(split)) for split in splits)
            own = [torch.ones(rows) if array is None else torch.from_numpy(array) for array, rows in arrays]
            if len(own) == 1:
                parts.append(own[0][None].to(device))
                continue
            largest = map(max, zip(*(each.shape for each in own), strict=True))
            whole = own[0].new_zeros(len(own), *largest, device=device)
            for place, each in zip(whole, own, strict=True):
                place[*map(slice, each.shape)] = each
            parts.append(whole)
        return Scored(parts[0], parts[1], None if is_even else parts[2])

    @cached_property
    def train(self) -> Scored:
        return self._padded([dataset.train for dataset in self.datasets])

    @cached_property
    def val(self) -> Scored:
        return self._padded([dataset.val for dataset in self.datasets])

    @property
    def test(self) -> Scored:
        return self._padded([dataset.test for dataset in self.datasets])

    @property
    def counts(self) -> list[int]:
        """The training rows of each data set."""
        return [len(dataset.train) for dataset in self.datasets]

    def train_dataloader(self) -> Loader:
        train, size = self.train, self.batch_size
        is_weighted = train.weights is not None and self.datasets[0].train.weights is not None
        weights = train.weights.flatten() if train.weights is not None and is_weighted else None
        rows = Rows(train.x.flatten(0, 1), train.y.flatten(0, 1), weights, self.counts)
        # The last block also holds the batches that not every data set has in full.
        starts = range(0, max(1, min(self.counts) // size), self.block_steps)
        stops = [*starts[1:], math.ceil(max(self.counts) / size)]
        return Loader([Block(rows, size, first, stop) for first, stop in zip(starts, stops, strict=True)])

    def loader(self, split: str) -> Loader:
        """Ranks take turns at the rows, so none is counted twice."""
        assert self.trainer
        whole, rank, ranks = getattr(self, split), self.trainer.global_rank, self.trainer.world_size
        firsts = range(0, whole.x.shape[1], self.score_rows)
        spans = [slice(first + rank, first + self.score_rows, ranks) for first in firsts]
        return Loader([whole.rows(span) for span in spans])

    def val_dataloader(self) -> Loader:
        return self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch
