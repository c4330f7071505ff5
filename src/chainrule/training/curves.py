"""The scalars that every run of a stack has for every epoch."""

from collections import defaultdict
from itertools import groupby

import numpy as np

from chainrule.runs.run import Curves


class StackCurves:
    """An epoch arrives as one array, and is dealt out to the runs only when they are read."""

    def __init__(self, runs: int) -> None:
        self._dealt: list[Curves] = [defaultdict(list) for _ in range(runs)]
        self._waiting: list[tuple[list[int], tuple[str, ...], np.ndarray]] = []

    def add(self, runs: list[int], tags: tuple[str, ...], values: np.ndarray) -> None:
        """`values` is (runs, tags)."""
        self._waiting.append((runs, tags, values))

    def __getitem__(self, run: int) -> Curves:
        for (runs, tags), epochs in groupby(self._waiting, key=lambda epoch: epoch[:2]):
            table = np.stack([values for _, _, values in epochs], axis=2)  # (runs, tags, epochs)
            for each, own in zip(runs, table.tolist(), strict=True):
                for tag, values in zip(tags, own, strict=True):
                    self._dealt[each][tag] += values
        self._waiting.clear()
        return self._dealt[run]
