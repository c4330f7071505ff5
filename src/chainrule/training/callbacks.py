"""The callbacks of a sweep's Trainer: its progress, and those that the config names."""

from collections.abc import Callable
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from chainrule.config.classes import find_class, import_named_classes
from chainrule.config.schema import Config
from chainrule.errors import UserError
from chainrule.training.datamodule import Block
from chainrule.training.module import StackModule


class ReportProgress(Callback):
    """Tells `report` what share of the stack's training is done."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self.report = report

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Block, batch_idx: int
    ) -> None:
        module = cast(StackModule, pl_module)
        left = 1 - (module.epoch + module.batch / batch.batches) / module.max_epochs
        if trainer.is_global_zero:
            self.report(1 - left * len(module.running) / len(module.configs))


def configured_callbacks(config: Config) -> list[Callback]:
    import_named_classes(config)
    callbacks = []
    for name, entry in config.callbacks.items():
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        if issubclass(find_class(entry["_target_"], Callback), EarlyStopping | ModelCheckpoint):
            raise UserError(
                f"callbacks.{name} would judge a whole stack by its mean. Set trainer.patience and "
                "trainer.monitor, which stop each run and keep its best weights."
            )
        try:
            callbacks.append(instantiate(entry, _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"callbacks.{name}: {error.__cause__ or error}") from None
    return callbacks
