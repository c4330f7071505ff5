"""Training one stack from start to finish, under a Trainer of its own."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as LateCallback
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from chainrule.build.losses import build_loss, output_units
from chainrule.data import Dataset
from chainrule.engine.backends.precision import float32_precision
from chainrule.engine.cost import Cost, cost_of
from chainrule.engine.runner import STEPS_PER_SEGMENT
from chainrule.engine.stack import as_columns
from chainrule.problem import METRICS
from chainrule.progress import Progress
from chainrule.runs.checkpoint import LAST, Checkpoint
from chainrule.runs.run import Run
from chainrule.training.callbacks import configured_callbacks
from chainrule.training.datamodule import Block, StackData
from chainrule.training.distributed import HandSyncedDDP
from chainrule.training.metrics import baseline
from chainrule.training.module import StackModule
from chainrule.training.recorder import Recorder
from chainrule.training.resume import Resume

# Multiply-adds between two chances to stop for a signal: about a second's worth.
BLOCK_PRODUCTS = {"cpu": 5e10, "cuda": 5e12}


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    loggers = {logging.getLogger(f"lightning.{part}"): 0 for part in ("pytorch", "fabric")}
    for logger in loggers:
        loggers[logger] = logger.level
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "TensorFloat32")  # the compiler's advice to lower the precision
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _trainer(
    max_epochs: int, devices: Sequence[torch.device], callbacks: list[Callback], validates: bool
) -> Trainer:
    kind = devices[0].type
    return Trainer(
        accelerator=kind,
        devices=[device.index for device in devices] if kind == "cuda" else len(devices),
        strategy=HandSyncedDDP() if len(devices) > 1 else "auto",
        plugins=[LightningEnvironment()],  # under Slurm, Lightning would requeue beside submitit
        # There it would also go on from any hpc_ckpt_*.ckpt that it finds in its folder.
        default_root_dir=os.path.join(os.devnull, "none") if SLURMEnvironment.detect() else None,  # noqa: PTH118
        max_epochs=max_epochs,
        callbacks=callbacks,
        limit_val_batches=None if validates else 0,
        num_sanity_val_steps=0,
        inference_mode=False,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=True,  # through Resume alone
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _block_steps(cost: Cost, runs: int, device: torch.device) -> int:
    segments = BLOCK_PRODUCTS[device.type] / max(1, cost.products * runs * STEPS_PER_SEGMENT)
    return STEPS_PER_SEGMENT * min(max(1, round(segments)), 64)


class ReportProgress(LateCallback):
    """Tells `report` how far the stack has come, and the best score of any run's kept weights."""

    def __init__(self, report: Callable[[Progress], None], objective: str, until: int | None) -> None:
        self.report, self.objective, self.until = report, objective, until
        self._kept: dict[int, float] = {}  # by run
        self._best: tuple[str, float, bool] = ("", 0.0, True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Block, batch_idx: int
    ) -> None:
        module = cast(StackModule, pl_module)
        last = min(max(module.epochs), self.until or math.inf)
        left = 1 - (module.epoch + module.batch / batch.batches) / last
        if trainer.is_global_zero:
            share = 1 - left * len(module.running) / len(module.configs)
            self.report(Progress(share, module.epoch + 1, *self._best))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(StackModule, pl_module)
        tags = self.objective, "val/auc", f"val/{METRICS[module.problems[0].task][1]}", "train/loss"
        tag = next(tag for tag in tags if tag in module.values)
        epochs, scores = module.early_stopping.best_epoch.tolist(), module.values[tag].tolist()
        for run, epoch, score in zip(module.order, epochs, scores, strict=True):
            if epoch == module.epoch and math.isfinite(score):
                self._kept[run] = score
        if self._kept:
            maximize = module.maximizes(tag)
            self._best = tag, (max if maximize else min)(self._kept.values()), maximize


def train_stack(
    runs: Sequence[Run],
    datasets: Sequence[Dataset],
    *,
    compile: bool,
    devices: Sequence[torch.device],
    report: Callable[[Progress], None],
    state: Path | None = None,
    until: int | None = None,
) -> list[Checkpoint | None]:
    """Give each run its result, and return its kept weights. Each of several `devices` makes this call.

    With a `state` to save to and resume from, the runs that are not done yet also get their files. Those
    that have more to train after the epoch `until` are paused there, as `pruned`.
    """
    config, distinct = runs[0].config, list({id(dataset): dataset for dataset in datasets}.values())
    sources = {id(dataset): number for number, dataset in enumerate(distinct)}
    callbacks = configured_callbacks(config)
    module = StackModule(
        [run.config for run in runs],
        [dataset.problem for dataset in datasets],
        sources=[sources[id(dataset)] for dataset in datasets],
        compile=compile,
        log_means=bool(callbacks),
    )
    cost = cost_of(module.stack, min(config.data.batch_size, len(distinct[0].train)))
    score_rows = max(256, 2**22 // (len(runs) * distinct[0].problem.outputs))
    data = StackData(distinct, config.data.batch_size, _block_steps(cost, len(runs), devices[0]), score_rows)
    folders = [run.folder if state and not run.done else None for run in runs]
    recorder = Recorder(config.logging, data, folders)
    resume = Resume(state, runs, recorder, callbacks, until)
    progress = ReportProgress(report, f"val/{config.objective.rpartition('/')[2]}", until)
    everyone = [*callbacks, progress, recorder, resume]

    with _quiet_libraries(), float32_precision(config.trainer.tf32):
        trainer = _trainer(max(module.epochs), devices, everyone, validates=len(distinct[0].val) > 0)
        if not trainer.is_global_zero:
            recorder.folders = [None] * len(runs)
        resume.load(trainer, module)
        if module.running and not resume.pauses(trainer, module):
            trainer.fit(module, datamodule=data)
        module.keep_best()
        data.trainer = trainer
        # Validated anew, so that the scores are those of the stored weights, whatever a callback did.
        ranked_on = "val" if len(distinct[0].val) else "train"
        for split in (ranked_on, "test") if len(distinct[0].test) else (ranked_on,):
            module.tested_split = split
            trainer.test(module, dataloaders=data.loader(split), verbose=False)
    return conclude(runs, datasets, module, resume)


def conclude(
    runs: Sequence[Run], datasets: Sequence[Dataset], module: StackModule, resume: Resume
) -> list[Checkpoint | None]:
    """`module` holds the best weights, and their scores from `trainer.test`."""
    stopping, recorder, weights = module.early_stopping, resume.recorder, module.stack.run_weights()
    scores = {tag: values.tolist() for tag, values in module.values.items()}
    best_epochs, diverged = stopping.best_epoch.tolist(), stopping.diverged.tolist()
    baselines = {key: baseline(dataset) for key, dataset in {id(each): each for each in datasets}.items()}
    directions = {
        f"{split}/{name}": more
        for name, more in module.scorer.directions().items()
        for split in ("train", "val")
    }
    paused = set(module.running if resume.paused else ())
    checkpoints: list[Checkpoint | None] = [None] * len(runs)
    for row, number in enumerate(module.order):
        run, dataset = runs[number], datasets[number]
        if run.done:
            continue
        run.epochs, run.maximize = len(recorder.curves[number]["train/loss"]), directions
        metrics = {tag: values[row] for tag, values in scores.items()}
        loss = metrics["val/loss" if "val/loss" in metrics else "train/loss"]
        is_finite = math.isfinite(loss)
        if diverged[row] or not is_finite:
            run.note = (
                f"the loss was not finite in epoch {run.epochs}; "
                f"try optim.lr below {run.config.optim.lr:g}, or optim.clip_norm=1"
            )
        if row in paused:
            run.status = "pruned"
            if recorder.folders[number]:
                resume.save_paused(number)
        elif not is_finite or (diverged[row] and not (best_epochs[row] and _has_learnt(run, dataset, loss))):
            run.status = "diverged"
        else:
            run.status, run.best_epoch, run.metrics = "finished", best_epochs[row], metrics
            run.baseline = baselines[id(dataset)]
            if diverged[row]:
                run.note = f"diverged, and keeps its weights from before: {run.note}"
            checkpoints[number] = Checkpoint(
                run.config, dataset.problem, dataset.preparation, weights[row], run.best_epoch
            )
        recorder.finish(number, run, checkpoints[number])
        if recorder.folders[number] and run.status != "pruned":
            (run.folder / LAST).unlink(missing_ok=True)
    return checkpoints


def _has_learnt(run: Run, dataset: Dataset, loss: float) -> bool:
    """Whether a loss is below that of scores of 0. A run that blows up from the start has nothing to keep."""
    split = dataset.val if len(dataset.val) else dataset.train
    zeros = torch.zeros(1, output_units(run.config, dataset.problem), len(split))
    target = as_columns(torch.from_numpy(split.y)[None])
    return loss < float(build_loss([run.config], [dataset.problem]).values(zeros, target).mean())
