"""The time and memory of everything but the training step."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from chainrule.build import outline
from chainrule.data import load_dataset
from chainrule.engine.cost import cost_of
from chainrule.sweep.app import compose

GRID = "optim.lr=0.01,0.02,0.05,0.1 model.dropout=0,0.1,0.3,0.5"
# Started through a small process, since a child's peak memory begins at its parent's size.
METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=-3, stderr=-3); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(line: str, folder: Path) -> tuple[float, float]:
    return measure_python(["-m", "chainrule", *line.split()], folder)


def measure_python(arguments: list[str], folder: Path) -> tuple[float, float]:
    """A command's seconds and peak megabytes, with at most 256 open files."""
    started = time.perf_counter()
    kilobytes = subprocess.check_output(
        [sys.executable, "-S", "-c", METER, sys.executable, *arguments],
        cwd=folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    return time.perf_counter() - started, int(kilobytes) / 1024


def write_own_data(folder: Path) -> None:
    import polars as pl

    rng = np.random.default_rng(0)
    values = rng.normal(size=(1_000_000, 50)).astype(np.float32)
    rows = pl.DataFrame(values).with_columns(label=np.where(values[:, 0] > 0, "yes", "no"))
    rows.write_csv(folder / "many.csv", float_precision=4)
    rows.head(100_000).write_csv(folder / "rows.csv", float_precision=4)
    for number in range(2_000):
        (kind := folder / "photos" / f"kind{number % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((128, 128)).save(
            kind / f"{number}.jpg"
        )


def commands(folder: Path) -> Iterator[tuple[str, float, float]]:
    sweep = f"train -m name=grid seed=range(8) {GRID}"
    many = "train -m trainer.max_epochs=5 optim.lr=0.01,0.02,0.05,0.1,0.2 model.dropout=0,0.2"
    once = "train trainer.max_epochs=1"
    table = f"{once} data.batch_size=1024 data=table data.target=label data.path"
    write_own_data(folder)
    lines = {
        "`--help`": "--help",
        "`train --help`": "train --help",
        "a misspelt key": "train -m seed=0,1 optim.lrr=1",
        "`train`, one run of 30 epochs": "train",
        "128 runs of 30 epochs": sweep,
        "the same again, all finished": sweep,
        "1,000 runs of 5 epochs": f"{many} name=thousand seed=range(100)",
        "10,000 runs of 5 epochs": f"{many} name=myriad seed=range(1000)",
        "`compare`, 1,000 runs": "compare outputs/thousand",
        "`compare`, 10,000 runs": "compare outputs/myriad",
        "`gradcheck model=cnn`": "gradcheck model=cnn",
        "`export`": "export outputs/grid",
        "a table of 100,000 × 50, one epoch": f"{table}=rows.csv name=rows",
        "a table of 1,000,000 × 50, one epoch": f"{table}=many.csv name=many",
        "`predict`, 100,000 rows": "predict outputs/rows rows.csv",
        "`predict`, 1,000,000 rows": "predict outputs/rows many.csv",
        "2,000 JPEGs of 128 × 128, one epoch": f"{once} data=images data.path=photos name=photos",
        "`predict`, those JPEGs": "predict outputs/photos photos",
    }
    for title, line in lines.items():
        yield title, *measure(line, folder)
    program = f"import chainrule; chainrule.train('name=api', 'seed=range(8)', *{GRID.split()})"
    yield "128 runs of 30 epochs, from Python", *measure_python(["-c", program], folder)
    assert len(list(folder.glob("outputs/myriad/*/best.ckpt"))) == 10_000
    assert len((folder / "predictions.csv").read_text().splitlines()) == 2_001


def stack_memory(folder: Path) -> Iterator[tuple[str, float, float]]:
    """Megabytes beyond a tiny run's, and those of weights, optimizer state, best weights and activations."""
    brief = "trainer.max_epochs=2 data.train_size=512 data.batch_size=256 model.dropout=0.2"
    _, start_up = measure(f"train name=tiny {brief} model.hidden=[1]", folder)
    stacks = {
        "8 × (3 × 1024), AdamW": "seed=range(8) model.hidden=[1024,1024,1024] optim=adamw",
        "32 × `cnn`": "seed=range(32) model=cnn",
        "512 × `mlp`": "seed=range(512) model.hidden=[256]",
    }
    for number, (title, overrides) in enumerate(stacks.items()):
        jobs = compose(*overrides.split(), *brief.split())
        config = jobs[0].config
        cost = cost_of(outline(config, load_dataset(config.data).problem), config.data.batch_size)
        _, peak = measure(
            f"train -m name=stack{number} {overrides} {brief} trainer.max_stack={len(jobs)}", folder
        )
        yield title, peak - start_up, len(jobs) * (cost.state + cost.activations) * cost.value_bytes / 2**20


def logging_share(arguments: list[str], folder: Path) -> dict[str, float]:
    line = [sys.executable, Path(__file__).with_name("logging_share.py"), "train", "-m", *arguments]
    printed = subprocess.check_output(line, cwd=folder)
    return json.loads(printed.splitlines()[-1])
