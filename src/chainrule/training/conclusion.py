"""Leaving each run of a trained stack its own files."""

import math
from collections.abc import Sequence

from chainrule.data import Dataset
from chainrule.runs.checkpoint import BEST, Checkpoint
from chainrule.runs.run import Run, write_curves
from chainrule.training.module import StackModule
from chainrule.training.recorder import Recorder


def conclude(runs: Sequence[Run], module: StackModule, recorder: Recorder, dataset: Dataset) -> None:
    """`module` holds the best weights, and their scores from `trainer.test`."""
    weights = {name: tensor.cpu() for name, tensor in module.stack.network.state_dict().items()}
    scores = {tag: values.tolist() for tag, values in module.latest.items()}
    best_epochs, diverged = module.keeper.best_epoch.tolist(), module.keeper.diverged.tolist()
    for place, run in enumerate(runs):
        record, curves = run, recorder.curves[place]
        if record.done:
            continue
        record.epochs, best = len(curves["train/loss"]), best_epochs[place]
        final = {tag: values[place] for tag, values in scores.items()}
        if diverged[place] or not math.isfinite(final.get("train/loss", 0)):
            record.status = "diverged"
            record.note = (
                f"the loss was not finite in epoch {record.epochs}; "
                f"try optim.lr below {run.config.optim.lr:g}, or optim.clip_norm=1"
            )
            (record.folder / BEST).unlink(missing_ok=True)
        else:
            record.status, record.best_epoch = "finished", best
            record.metrics = {tag: curves[tag][best - 1] for tag in curves if tag.startswith("val/")} | final
            # Cloned, since saving a view would save the whole stack.
            own = {name: tensor[place].clone() for name, tensor in weights.items()}
            Checkpoint(run.config, dataset.problem, dataset.preparation, own, best).write(record.folder)
        if log := recorder.logs.get(place):
            if tested := {tag: value for tag, value in record.metrics.items() if tag.startswith("test/")}:
                log.scalars(record.epochs, tested)
            log.flush()
        write_curves(record.folder, curves)
        record.write()  # last: a run is done only when all its files are there
