"""The callbacks that a config names, and which of Lightning's own can work on a stack."""

from lightning.pytorch import Callback, callbacks

from chainrule.config.classes import find_class, import_named_classes
from chainrule.config.schema import Config
from chainrule.errors import UserError, describe

_AVERAGES = "averages outside the stack's own step. Set optim.ema, as in optim.ema=0.99."
_NO_OPTIMIZER = "works through a torch optimizer, and a stack has its own."
# These would train, or keep, other weights than a run's config says.
_NEVER = {
    "WeightAveraging": _AVERAGES,
    "StochasticWeightAveraging": _AVERAGES,
    "BaseFinetuning": f"{_NO_OPTIMIZER} To start from trained weights, set init_from.",
    "GradientAccumulationScheduler": f"{_NO_OPTIMIZER} Raise data.batch_size.",
    "LearningRateFinder": f"{_NO_OPTIMIZER} Sweep optim.lr.",
    "LearningRateMonitor": f"{_NO_OPTIMIZER} Each run's rate is logged as optim/lr.",
    "ModelPruning": "would prune across runs. Prune what the model's to_torch() returns.",
}
_BY_THE_MEAN = (
    "would judge a whole stack by its mean. Set trainer.patience and trainer.monitor, "
    "which stop each run and keep its best weights."
)
_NO_LOGGER = "needs one of Lightning's loggers, and each run here writes its own events. Leave it out."
# These suit a Trainer of the user's own, which is for the user to stop, save and log.
_NOT_IN_A_SWEEP = {
    "EarlyStopping": _BY_THE_MEAN,
    "ModelCheckpoint": _BY_THE_MEAN,
    "SpikeDetection": _BY_THE_MEAN,
    "OnExceptionCheckpoint": "is not needed: a stack is saved every trainer.checkpoint_seconds.",
    "Timer": "would end runs by the clock, and call them finished. Set trainer.max_epochs.",
    "BatchSizeFinder": "would change the runs' results. Sweep data.batch_size.",
    "BasePredictionWriter": "is for Trainer.predict. Use chainrule predict.",
    "ProgressBar": "would be drawn for each stack, over the sweep's own bar. Leave it out.",
    "DeviceStatsMonitor": _NO_LOGGER,
    "ThroughputMonitor": _NO_LOGGER,
}


def require_fitting(kind: type[Callback], name: str, own_trainer: bool = False) -> None:
    for stock, reason in (_NEVER if own_trainer else _NEVER | _NOT_IN_A_SWEEP).items():
        if issubclass(kind, getattr(callbacks, stock)):
            raise UserError(f"{name} {reason}")


def configured_callbacks(config: Config) -> list[Callback]:
    import_named_classes(config)
    made = []
    for name, entry in config.callbacks.items():
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        require_fitting(find_class(entry.get("_target_", ""), Callback), f"callbacks.{name}")
        try:
            made.append(instantiate(entry, _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"callbacks.{name} raised {describe(error.__cause__ or error)}") from None
    return made
