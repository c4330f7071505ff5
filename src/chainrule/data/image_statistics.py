"""What a recipe for images measures before it trains: how pixels go together, and whether mirroring helps."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chainrule.data.dataset import Dataset, Split
from chainrule.data.preprocessor import Features, Pixels

_WHITENED_CHANNELS = 4  # with more, the patches' filters would outnumber the first stage's channels
_SAMPLED_VALUES = 2**17
_TRIAL_ROWS = 1_000
_TRIAL_SIDE, _CELLS, _DIRECTIONS = 32, 4, 8
_RIDGE = 0.1
# In standard errors: the gain that mirroring must show, and the loss on any one output that forbids it.
_GAIN, _LOSS = 2.0, 2.5


def _spread(split: Split, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(split))[:count]


def _floats(x: np.ndarray, features: Features) -> np.ndarray:
    return features.as_floats(x) if isinstance(features, Pixels) else x


def patch_moments(train: Split, features: Features) -> tuple[tuple[float, ...], ...]:
    """The mean of p pᵀ over the 2 × 2 patches p of some training images. Empty for other data."""
    shape = features.shape
    if len(shape) != 3 or shape[0] > _WHITENED_CHANNELS or min(shape[1:]) < 2:
        return ()
    images = _floats(train.x[_spread(train, max(16, _SAMPLED_VALUES // train.x[0].size))], features)
    step = max(1, min(shape[1:]) // 32)
    windows = sliding_window_view(images, (2, 2), axis=(2, 3))[:, :, ::step, ::step]
    patches = windows.transpose(1, 4, 5, 0, 2, 3).reshape(4 * shape[0], -1).astype(float)
    return tuple(map(tuple, (patches @ patches.T / patches.shape[1]).tolist()))


def with_mirror_trial(dataset: Dataset) -> Dataset:
    """Settles `augment.flip=auto`."""
    if len(dataset.problem.input_shape) != 3:
        return dataset
    mirrors = len(dataset.val) > 1 and _mirroring_helps(dataset)
    verdict = (
        "on, since validation rows show a gain" if mirrors else "off, since no validation rows show a gain"
    )
    note = f"Mirrored images: {verdict} (augment.flip={str(not mirrors).lower()} overrules that)"
    return replace(dataset, problem=replace(dataset.problem, mirrors=mirrors), notes=(*dataset.notes, note))


def _mirroring_helps(dataset: Dataset) -> bool:
    """Fits kernel ridge regression twice, once blind to mirroring, and compares the errors on unseen rows."""
    (x, mirrored, y), (x_val, mirrored_val, y_val) = (
        _sample(dataset, part) for part in (dataset.train, dataset.val)
    )
    width, mean = max(2 * float(x.var(0).sum()), 1e-12), y.mean(0)

    def kernel(rows: np.ndarray) -> np.ndarray:
        distances = (rows**2).sum(1)[:, None] + (x**2).sum(1) - 2 * rows @ x.T
        return np.exp(-np.maximum(distances, 0) / width)

    def errors(train: np.ndarray, val: np.ndarray) -> np.ndarray:
        """Of the validation rows, and then of each training row when it is left out of the fit."""
        inverse = np.linalg.inv(train + _RIDGE * np.eye(len(x)))
        weights = inverse @ (y - mean)
        return np.vstack([val @ weights + mean - y_val, weights / inverse.diagonal()[:, None]]) ** 2

    plain = kernel(x), kernel(x_val)
    blind = plain[0] + kernel(mirrored), plain[1] + kernel(mirrored_val)
    gains = errors(*plain) - errors(*blind)  # (rows, outputs)

    def score(values: np.ndarray) -> np.ndarray:
        return values.mean(0) / (values.std(0, ddof=1) / len(values) ** 0.5 + 1e-9)

    # Many classes that gain must not outvote two, such as left and right arrows, that become one.
    is_clear = score(gains.sum(1)) > _GAIN and score(gains).min() > -_LOSS
    return bool(is_clear and gains[: len(y_val)].sum() > 0)


def _sample(dataset: Dataset, split: Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Descriptions of some images and of their mirror images, and their targets as columns."""
    rows, plain, mirrored = _spread(split, _TRIAL_ROWS), [], []
    for some in np.array_split(rows, -(-len(rows) // 32)):
        images = _floats(split.x[some], dataset.preprocessor.features)
        images = _means(images, _TRIAL_SIDE)
        plain.append(_description(images))
        mirrored.append(_description(images[..., ::-1]))
    y = split.y[rows]
    columns = y[:, None] == np.arange(dataset.problem.outputs) if y.ndim == 1 else y
    return np.concatenate(plain), np.concatenate(mirrored), columns.astype(float)


def _means(images: np.ndarray, cells: int) -> np.ndarray:
    """Over a grid of up to `cells` × `cells`, which looks the same in a mirror."""

    def shares(side: int) -> np.ndarray:
        count = min(cells, side)
        fine = np.repeat(np.eye(count, dtype=np.float32), side, axis=1)
        return fine.reshape(count, side, count).sum(2) / side

    return shares(images.shape[-2]) @ images @ shares(images.shape[-1]).T


def _description(images: np.ndarray) -> np.ndarray:
    """For each cell of a coarse grid: its colour, and the strength of its edges in each direction."""
    grey = np.pad(images.mean(1, keepdims=True), [(0, 0), (0, 0), (1, 1), (1, 1)], mode="edge")
    down, across = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1], grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False, dtype=np.float32)[:, None, None]
    # An edge counts for the directions within 45° of its own.
    edges = np.maximum(np.cos(angles) * across + np.sin(angles) * down - 0.5**0.5 * np.hypot(down, across), 0)
    edges = np.sqrt(_means(edges, _CELLS)).reshape(len(images), -1)
    edges /= np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6
    colours = _means(images, _CELLS).reshape(len(images), -1)
    return np.hstack([edges, colours * 0.3 / colours.shape[1] ** 0.5])
