"""Times one peer on one workload, in a process of its own: peers.py PEER DEVICE EPOCHS OVERRIDE..."""

import importlib
import json
import sys
import time

import nets  # noqa: F401  # a class is found only among what is imported
import numpy as np

import chainrule
from chainrule.config.schema import Config
from chainrule.data import Dataset, Split, load_dataset


def floats(split: Split, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Peers get their images as floats, converted once and outside the timing."""
    scale, shift = (
        np.float32(v).reshape(-1, 1, 1) for v in (dataset.problem.pixel_scale, dataset.problem.pixel_shift)
    )
    return (split.x * scale + shift if split.x.dtype == np.uint8 else split.x), split.y


def main() -> None:
    peer, device, epochs, *overrides = sys.argv[1:]
    configs = chainrule.compose(*overrides)
    dataset = load_dataset(configs[0].data)
    train = getattr(importlib.import_module("peer_jax" if peer == "jax" else "peer_torch"), peer)
    if peer in ("loop", "lightning"):  # these train one run at a time: time each shape once, and scale up
        shapes = {config.model.model_dump_json(exclude={"dropout"}): [config] for config in configs}
        groups = list(shapes.values())
    else:
        groups = [configs]

    data = floats(dataset.train, dataset), floats(dataset.val, dataset)

    def timed(group: list[Config]) -> tuple[float, float, float]:
        ends, started = [], time.perf_counter()
        accuracy = train(
            group, dataset.problem, *data, device, int(epochs), lambda: ends.append(time.perf_counter())
        )
        epoch = np.median(np.diff(ends)) / len(group)  # the first epoch compiles, and is left out
        return epoch, time.perf_counter() - started, accuracy

    if peer == "lightning":  # a sweep pays for starting the libraries and the device only in its first job
        train(groups[0], dataset.problem, *data, device, 1, lambda: None)
    means = np.mean([timed(group) for group in groups], axis=0)
    print(json.dumps(dict(zip(("epoch", "whole", "accuracy"), means, strict=True))))


if __name__ == "__main__":
    main()
