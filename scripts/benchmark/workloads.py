"""What is timed. A workload is a chainrule command, and every peer gets its configs and its rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    data: str  # digits, table, photos, mnist or fashion_mnist
    overrides: str
    seeds: int
    short: int  # epochs; a steady cost is taken over a fifth of `long`
    long: int
    gpu_long: int = 0  # the default is `long`
    rows: int | None = None  # of MNIST or Fashion-MNIST, with a fifth as many to validate on

    def arguments(self, scratch: Path, roots: dict[str, str | None]) -> list[str]:
        if self.data == "digits":
            data = ["data.val_fraction=0.14", "data.test_fraction=0.1605"]  # 1,257 and 252 rows
        elif self.data in ("table", "photos"):
            data = ["data=arrays", f"data.path='{made_up(self.data, scratch)}'", "optim=sgd"]
        else:
            data = [f"data={self.data}", "data.batch_size=128"]
            data += [f"data.root='{roots[self.data]}'"] if roots[self.data] else []
            data += [f"data.train_size={self.rows}"] if self.rows else []
            data += [f"data.val_fraction={self.rows / 5 / 60_000 if self.rows else 1 / 6}"]
        lines = [*data, "trainer.patience=null", f"seed=range({self.seeds})", *self.overrides.split()]
        return list({line.partition("=")[0]: line for line in lines}.values())

    def for_gpu(self) -> "Workload":
        seeds, data = 1 if self.seeds == 1 else 8 * self.seeds, "mnist" if self.rows else self.data
        return replace(self, data=data, seeds=seeds, rows=None, long=self.gpu_long or self.long)


def made_up(kind: str, scratch: Path) -> Path:
    """Rows that can be learned: 30 features in 2 classes, or 3 × 32 × 32 images in 10."""
    path = scratch / f"{kind}.npz"
    if not path.exists():
        rng, rows = np.random.default_rng(0), {"table": 14_000, "photos": 2_500}[kind]
        if kind == "table":
            x = rng.normal(size=(rows * 7 // 5, 30)).astype(np.float32)
            y = (np.tanh(x @ rng.normal(size=(30, 8)) / 3) @ rng.normal(size=8) > 0).astype(np.int64)
        else:
            y = rng.integers(10, size=rows * 7 // 5)
            x = (
                rng.integers(64, size=(10, 3, 32, 32))[y] + rng.integers(192, size=(len(y), 3, 32, 32))
            ).astype(np.uint8)
        parts = zip(
            ("train", "val", "test"), *(np.split(a, [rows, rows * 6 // 5]) for a in (x, y)), strict=True
        )
        np.savez(path, **{f"{n}_{part}": a for part, *pair in parts for n, a in zip("xy", pair, strict=True)})
    return path


RATES = "optim.lr=0.01,0.03 model.dropout=0.1,0.3"
ONE = "optim.lr=0.01 model.dropout=0.2"

MAIN = {
    "digits": Workload("digits", "optim.lr=0.01,0.02,0.05,0.1 model.dropout=0,0.1,0.3,0.5", 8, 10, 300, 900),
    "table": Workload(
        "table",
        "optim=adamw model.hidden=[128,128] data.batch_size=64 optim.lr=0.001,0.003 model.dropout=0.1,0.3",
        8,
        2,
        26,
        150,
    ),
    "fashion": Workload("fashion_mnist", f"model.hidden=[100] {RATES}", 8, 2, 56, 36, rows=10_000),
    "lenet": Workload("mnist", "model=lenet5 optim.lr=0.01,0.03 model.dropout=0.2", 4, 1, 10, 8, rows=5_000),
    "single": Workload("digits", "model.dropout=0.2", 1, 50, 2000),
}

SHAPES = "model.width=16,24,32,48,64,80,96,128 model.depth=1,2,3 model.activation=relu,tanh,sigmoid"
MODULE = "model=module optim.lr=0.01,0.03 model.net._target_=nets."

# First commands of `long` epochs. The rival trains each architecture once, for `short` epochs.
FIRST = {
    "shapes": Workload("digits", f"{SHAPES} model.dropout=0.2", 1, 30, 30),
    "adamw": Workload(
        "table",
        "optim=adamw data.batch_size=64 model.width=32,64,128,192 model.depth=1,2,3 "
        "model.activation=relu,gelu optim.lr=0.001,0.003 model.dropout=0.1",
        1,
        2,
        10,
    ),
    "uneven": Workload(
        "digits",
        "model.hidden=[20],[200],[100,50],[50,100],[90,60,30],[33,33,33,33] "
        f"model.activation=relu,silu model.batch_norm=true {RATES}",
        1,
        3,
        30,
    ),
    "images": Workload(
        "mnist",
        "model.width=32,64,128 model.depth=1,2 model.activation=relu,tanh optim.lr=0.01,0.03 "
        "model.dropout=0.2",
        2,
        2,
        15,
        rows=10_000,
    ),
    "thousand": Workload("digits", MAIN["digits"].overrides, 64, 30, 30),
    "module": Workload("digits", f"{MODULE}ResidualMlp", 32, 30, 30),
    **{
        name: Workload("digits", MODULE + name, 8, 10, 30)
        for name in ("ResidualMlp", "ConvNet", "Encoder", "Lstm", "Embedded")
    },
}

# Shapes that nothing was tuned to.
WIDE = {
    "odd widths": Workload("digits", f"model.hidden=[97,33,51] data.batch_size=37 {RATES}", 2, 5, 150),
    "deep and narrow": Workload(
        "digits", f"model.hidden={[24] * 12} optim.lr=0.01 model.dropout=0.02".replace(", ", ","), 4, 5, 120
    ),
    "3 × 1024": Workload("mnist", f"model.hidden=[1024,1024,1024] {ONE}", 2, 1, 7, rows=5_000),
    "batch 1": Workload("digits", "data.batch_size=1 optim.lr=0.002 model.dropout=0.2", 4, 2, 30),
    "batch 4,096": Workload("table", f"model.hidden=[128,128] data.batch_size=4096 {RATES}", 1, 5, 70),
    "2 runs": Workload("digits", ONE, 2, 10, 400),
    "2,000 runs": Workload("digits", RATES, 500, 2, 10),
    "widths × activations": Workload(
        "digits", f"model.hidden=[16],[48],[128],[64,32] model.activation=relu,tanh,softplus {ONE}", 2, 5, 80
    ),
    "CNN with batch norm": Workload(
        "photos", f"model=cnn model.batch_norm=true data.batch_size=128 {ONE}", 2, 1, 5
    ),
    "tied": Workload("mnist", f"model.hidden=[500] model.tying=0.0625 {ONE}", 2, 1, 15, rows=5_000),
    "recurrent": Workload("digits", f"model=elman {ONE}", 4, 5, 120),
    "early stopping": Workload("digits", f"{RATES} trainer.patience=10", 8, 3, 300),
}
