"""Where the values of each number lie, which a network's scaling and embedding are fitted to."""

import numpy as np

PIECES = 48
_MOST_ROWS = 2**14
_FINEST = 1e-5  # standard deviations


def knots_of(x: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """For each feature of the training rows, its rising quantiles; none for one with up to two values."""
    sample = x[:: -(-len(x) // _MOST_ROWS)]
    is_flag = ((sample == 0) | (sample == 1)).all(axis=0)
    return tuple(() if flag else _knots(values) for flag, values in zip(is_flag, sample.T, strict=True))


def _knots(values: np.ndarray) -> tuple[float, ...]:
    """A value that many rows repeat, as 0 often is, takes one piece and leaves the rest to the others."""
    # A piece between two roundings of one value, as of a sine at 0, would magnify their difference.
    step = 2.0 ** np.floor(np.log2(_FINEST * values.std(dtype=float) or 1))
    distinct, counts = np.unique((values.astype(float) / step).round() * step, return_counts=True)
    if len(distinct) <= PIECES + 1:
        return tuple(distinct.tolist()) if len(distinct) > 2 else ()
    shares = counts.astype(float)
    for _ in range(8):
        shares = np.minimum(shares, shares.sum() / PIECES)
    middles = shares.cumsum() - shares / 2
    places = np.interp(np.linspace(middles[0], middles[-1], PIECES + 1), middles, np.arange(len(distinct)))
    return tuple(distinct[np.unique(places.round().astype(int))].tolist())
