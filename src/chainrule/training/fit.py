"""Training one stack from start to finish, under a Trainer of its own."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from chainrule.data import Dataset
from chainrule.engine.cost import Cost, cost_of
from chainrule.engine.numerics import kernels
from chainrule.engine.runner import STEPS_PER_REPLAY
from chainrule.runs.checkpoint import read_checkpoint
from chainrule.runs.run import Run
from chainrule.training.callbacks import ReportProgress, configured_callbacks
from chainrule.training.conclusion import conclude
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
    state: Path,
    compile: bool,
    devices: Sequence[torch.device],
    report: Callable[[float], None],
) -> None:
    """With several `devices`, one process for each makes this call. Runs that are done keep their files."""
    dataset = datasets[0]
    config, problem = runs[0].config, dataset.problem
    cost = cost_of(config, problem, min(config.data.batch_size, len(dataset.train)))
    score_rows = max(256, 2**22 // (len(runs) * problem.outputs))
    data = StackData(dataset, config.data.batch_size, _block_steps(cost, len(runs), devices[0]), score_rows)
    callbacks = configured_callbacks(config)
    recorder = Recorder(config, data, [None if run.done else run.folder for run in runs])
    identities = [run.identity for run in runs]
    resume = Resume(state, identities, recorder, callbacks, config.trainer.checkpoint_seconds)
    module = StackModule(
        [run.config for run in runs], problem, compile=compile, observer=recorder, log_means=bool(callbacks)
    )
    if config.init_from:
        module.stack.load_runs([read_checkpoint(Path(str(run.config.init_from))).weights for run in runs])

    products = cost.products * len(runs) / cost.matrices
    with _quiet_libraries(), kernels(devices[0], tf32=config.trainer.tf32, products=products):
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
    if trainer.is_global_zero:
        conclude(runs, module, recorder, dataset)
