"""Successive halving against the full grid, and against Optuna's over a plain PyTorch loop.

python scripts/benchmark/halving.py data=table data.path=airfoil.csv data.target=sound_pressure

Each contender is a process of its own, timed whole, with an empty cache. The peer is handed prepared arrays.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

EPOCHS = 81
GRID = {
    "optim.lr": [0.0003, 0.003, 0.03],
    "optim.weight_decay": [0, 0.1, 1],
    "model.hidden": [[32], [128], [64, 64]],
    "model.dropout": [0, 0.2, 0.5],
}
FIXED = ["optim=adamw", "optim.schedule=constant", "data.batch_size=32", "trainer.patience=null"]


def peer(file: str) -> None:
    """Prints the epochs that it trained, and its winner."""
    import optuna
    import torch
    from torch import nn

    arrays = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    x, y, val_x, val_y = (arrays[name] for name in ("x", "y", "val_x", "val_y"))
    regression = y.is_floating_point()
    criterion, outputs = (
        (nn.MSELoss(), y.shape[1]) if regression else (nn.CrossEntropyLoss(), int(y.max()) + 1)
    )
    configs = list(itertools.product(*GRID.values()))
    random.Random(0).shuffle(configs)
    epochs = 0

    def error(scores: torch.Tensor) -> float:
        """Lower is better, in the order of the command's default objective."""
        if regression:
            return criterion(scores, val_y).item()
        if outputs > 2:
            return (scores.argmax(1) != val_y).float().mean().item()
        margin = scores[:, 1] - scores[:, 0]
        return (margin[val_y == 1, None] < margin[val_y == 0]).float().mean().item()  # 1 − AUC

    def trial_of(trial: optuna.Trial) -> float:
        nonlocal epochs
        lr, decay, hidden, dropout = configs[trial.number]
        torch.manual_seed(0)
        model, sizes = nn.Sequential(), [x.shape[1], *hidden]
        for inputs, units in itertools.pairwise(sizes):
            model += nn.Sequential(
                nn.Linear(inputs, units), nn.ReLU(), *[nn.Dropout(dropout)] * bool(dropout)
            )
        model.append(nn.Linear(sizes[-1], outputs))
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
        kept = (np.inf, np.inf)  # the loss and the error of the best epoch
        for epoch in range(1, EPOCHS + 1):
            model.train()
            for rows in torch.randperm(len(x)).split(32):
                optimizer.zero_grad()
                criterion(model(x[rows]), y[rows]).backward()
                optimizer.step()
            epochs += 1
            with torch.no_grad():
                scores = model.eval()(val_x)
                kept = min(kept, (criterion(scores, val_y).item(), error(scores)))
            trial.report(kept[1], epoch)
            if epoch < EPOCHS and trial.should_prune():
                raise optuna.TrialPruned
        return kept[1]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=3, reduction_factor=3)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(), pruner=pruner)
    study.optimize(trial_of, n_trials=len(configs))
    print(json.dumps([epochs, configs[study.best_trial.number]]))


def timed(folder: Path, *arguments: str) -> tuple[float, str]:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return time.perf_counter() - started, output


def main(data: list[str]) -> None:
    import chainrule
    from chainrule.data import dataset_for
    from chainrule.report.order import Order
    from chainrule.runs.run import read_records

    sweeps = [f"{key}={','.join(map(str, values)).replace(' ', '')}" for key, values in GRID.items()]
    keys = [*data, *FIXED, f"trainer.max_epochs={EPOCHS}"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, found = Path(scratch), {}
        for search in ("grid", "halving"):
            place = f"output_dir={folder}", f"name={search}", f"search={search}"
            seconds, _ = timed(folder, "-m", "chainrule", "train", "-m", *keys, *sweeps, *place)
            runs = read_records(folder / search)[0]
            finished = [run for run in runs if run.status == "finished"]
            ranking = [[run.value(key) for key in GRID] for run in Order(finished).sorted(finished)]
            found[f"search={search}"] = seconds, sum(run.epochs for run in runs), ranking

        dataset, file = dataset_for(chainrule.compose(*keys)[0]), folder / "rows.npz"
        x, val_x = (part.x.reshape(len(part), -1).astype("f4") for part in (dataset.train, dataset.val))
        if dataset.problem.pixel_scale:
            x, val_x = (
                rows * dataset.problem.pixel_scale[0] + dataset.problem.pixel_shift[0] for rows in (x, val_x)
            )
        np.savez(file, x=x, y=dataset.train.y, val_x=val_x, val_y=dataset.val.y)
        seconds, output = timed(folder, "-P", __file__, "--peer", str(file))
        epochs, winner = json.loads(output)
        found["Optuna, plain loop"] = seconds, epochs, [winner]

    print(f"{'':<20}{'seconds':>8}{'epochs':>8}  its winner's rank in the grid")
    for name, (seconds, epochs, ranking) in found.items():
        print(f"{name:<20}{seconds:8.1f}{epochs:8,}  {found['search=grid'][2].index(ranking[0]) + 1}")


if __name__ == "__main__":
    peer(sys.argv[2]) if sys.argv[1:2] == ["--peer"] else main(sys.argv[1:])
