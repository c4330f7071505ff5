"""Training one stack from start to finish, under a Trainer of its own."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from chainrule.data import Dataset
from chainrule.engine.backends.precision import float32_precision
from chainrule.engine.cost import Cost, cost_of
from chainrule.engine.runner import STEPS_PER_REPLAY
from chainrule.runs.checkpoint import Checkpoint
from chainrule.runs.run import Run
from chainrule.training.callbacks import ReportProgress, configured_callbacks
from chainrule.training.datamodule import StackData
from chainrule.training.distributed import HandSyncedDDP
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
    replays = BLOCK_PRODUCTS[device.type] / max(1, cost.products * runs * STEPS_PER_REPLAY)
    return STEPS_PER_REPLAY * min(max(1, round(replays)), 64)


def train_stack(
    runs: Sequence[Run],
    datasets: Sequence[Dataset],
    *,
    compile: bool,
    devices: Sequence[torch.device],
    report: Callable[[float], None],
    state: Path | None = None,
) -> list[Checkpoint | None]:
    """Give each run its result, and return its kept weights. Each of several `devices` makes this call.

    With a `state` to save to and resume from, the runs that are not done yet also get their files.
    """
    dataset = datasets[0]
    config, problem = runs[0].config, dataset.problem
    callbacks = configured_callbacks(config)
    score_rows = max(256, 2**22 // (len(runs) * problem.outputs))
    data = StackData(dataset, config.data.batch_size, score_rows=score_rows)
    recorder = Recorder(config, data, [run.folder if state and not run.done else None for run in runs])
    resume = Resume(
        state, [run.identity for run in runs], recorder, callbacks, config.trainer.checkpoint_seconds
    )
    module = StackModule(
        [run.config for run in runs], problem, compile=compile, observer=recorder, log_means=bool(callbacks)
    )
    cost = cost_of(module.stack, min(config.data.batch_size, len(dataset.train)))
    data.block_steps = _block_steps(cost, len(runs), devices[0])

    with _quiet_libraries(), float32_precision(config.trainer.tf32):
        everyone = [*callbacks, ReportProgress(report), resume]
        trainer = _trainer(config.trainer.max_epochs, devices, everyone, validates=len(dataset.val) > 0)
        if not trainer.is_global_zero:
            recorder.folders = [None] * len(runs)
        resume.load(trainer, module)
        if module.running and module.epoch < config.trainer.max_epochs:
            trainer.fit(module, datamodule=data)
        module.keep_best()
        data.trainer = trainer
        splits = ([] if len(dataset.val) else ["train"]) + (["test"] if len(dataset.test) else [])
        for split in splits:
            module.tested_split = split
            trainer.test(module, dataloaders=data.loader(split), verbose=False)
    return conclude(runs, module, recorder, dataset)


def conclude(
    runs: Sequence[Run], module: StackModule, recorder: Recorder, dataset: Dataset
) -> list[Checkpoint | None]:
    """`module` holds the best weights, and their scores from `trainer.test`."""
    weights = {name: tensor.cpu() for name, tensor in module.stack.network.state_dict().items()}
    scores = {tag: values.tolist() for tag, values in module.latest.items()}
    best_epochs, diverged = module.keeper.best_epoch.tolist(), module.keeper.diverged.tolist()
    checkpoints: list[Checkpoint | None] = [None] * len(runs)
    for place, run in enumerate(runs):
        if run.done:
            continue
        curves, best = recorder.curves[place], best_epochs[place]
        run.epochs = len(curves["train/loss"])
        final = {tag: values[place] for tag, values in scores.items()}
        if diverged[place] or not math.isfinite(final.get("train/loss", 0)):
            run.status = "diverged"
            run.note = (
                f"the loss was not finite in epoch {run.epochs}; "
                f"try optim.lr below {run.config.optim.lr:g}, or optim.clip_norm=1"
            )
        else:
            run.status, run.best_epoch = "finished", best
            run.metrics = {tag: curves[tag][best - 1] for tag in curves if tag.startswith("val/")} | final
            # Cloned, since saving a view would save the whole stack.
            own = {name: tensor[place].clone() for name, tensor in weights.items()}
            checkpoints[place] = Checkpoint(run.config, dataset.problem, dataset.preparation, own, best)
        recorder.finish(place, run, checkpoints[place])
    return checkpoints
