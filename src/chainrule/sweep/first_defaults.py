"""A table's sweep that began under the first release's defaults keeps them, so its command still finds it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from chainrule.config.check import check
from chainrule.config.defaults import configure
from chainrule.config.keys import lookup, replaced
from chainrule.runs.identity import KnownCode, identify
from chainrule.runs.run import Run

FIRST_DEFAULTS = (
    "This sweep began with earlier defaults for tables, and keeps them. For today's, give it a new name=..."
)

_MARK = "data.target_encoding"  # off in no later run whose command did not say so
_FIRST = {
    _MARK: False,
    "data.batch_size": 32,
    "model.hidden": [64],
    "model.activation": "relu",
    "model.dropout": 0.0,
    "model.init_scale": 0.25,
    "model.scaling": "none",
    "model.embedding": "none",
    "model.embedding_size": 8,
    "model.max_embedded": None,
    "model.frequency_scale": 1.0,
    "model.learn_scale": False,
    "model.bounded": False,
    "optim.lr": 0.005,
    "optim.weight_decay": 0.1,
    "optim.decay_steps": None,
    "optim.beta2": 0.999,
    "optim.ema": 0.0,
    "optim.warmup": 0.0,
    "optim.schedule": "constant",
    "trainer.max_epochs": 200,
    "trainer.patience": 20,
}


def keep_first_defaults(runs: Sequence[Run], records: Iterable[Run], code: KnownCode) -> bool:
    """Changes the runs, and says so, if under those defaults the folder has any of them."""
    stored = {
        record.identity
        for record in records
        if record.value("data.name") == "table" and not record.value(_MARK) and _MARK not in record.overridden
    }
    if not stored or runs[0].config.search.name == "portfolio":
        return False
    today = configure({"data": "table"}).model_dump()
    earlier = [_under_first_defaults(run, today) for run in runs]
    identify(earlier, code)
    if stored.isdisjoint(run.identity for run in earlier):
        return False
    for run, first in zip(runs, earlier, strict=True):
        run.values, run.composed, run.config = first.values, first.composed, first.config
    return True


def _under_first_defaults(run: Run, today: dict[str, object]) -> Run:
    values, composed = run.values, run.composed
    for key, value in _FIRST.items() if run.config.data.name == "table" else ():
        if key not in run.overridden and run.value(key) == lookup(today, key) is not None:
            values, composed = replaced(values, key, value), replaced(composed, key, value)
    first = replace(run, values=values, composed=composed)
    first.config = check(values)
    return first
