"""What a user reads after a sweep: TensorBoard events, figures and the ranking."""

import numpy as np

# The folders that a summary adds to a sweep. They hold no run.json, and TensorBoard shows them as runs.
SUMMARY = "summary"
MEANS = "mean"


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` rows. The first ones would not do, since a split may be sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)
