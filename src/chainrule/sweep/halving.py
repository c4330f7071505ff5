"""Successive halving: train all configs for a few epochs, then ever fewer of the best for ever more.

A rung is a pause, and no part of a run's identity, so a survivor ends as it would have in the plain grid.
Each rung is ranked from the curves up to it, so the same command decides the same however far runs have got.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from chainrule.config.cluster import Halving
from chainrule.config.schema import REPEATS
from chainrule.phrases import counted
from chainrule.report.order import Order
from chainrule.runs.identity import decisive_keys, digest
from chainrule.runs.run import Curves, Run, read_curves

# Trains runs up to an epoch, or with None to their end, and returns their records.
Train = Callable[[list[Run], int | None], list[Run]]


def rungs(configs: int, epochs: int, search: Halving) -> list[int]:
    """The epochs after which configs are pruned: as many as leave one config, from `min_epochs` on."""
    found: list[int] = []
    while (ratio := search.factor ** (len(found) + 1)) <= max(configs, search.factor):
        if epochs / ratio < search.min_epochs or configs == 1:
            break
        found.insert(0, round(epochs / ratio))
    return found


def _at_epoch(curves: Curves, epoch: int) -> dict[str, float]:
    return {tag: values[epoch - 1] for tag, values in curves.items() if len(values) >= epoch}


def _kept_epoch(run: Run, curves: Curves, last: int, order: Order) -> int:
    """The one whose weights it would keep if it ended after `last`."""
    if "val/loss" not in curves:
        return last
    monitor = run.value("trainer.monitor")
    sign = -1 if order.maximizes(monitor) else 1
    costs = [sign * value if math.isfinite(value) else math.inf for value in curves[monitor][:last]]
    return costs.index(min(costs)) + 1


def _ranked(records: Sequence[Run], rung: int, objective: str) -> list[str]:
    """The settings of runs on one data set, best first, each by the mean of its repeats."""
    broken, curves = set(), {}
    for run in records:
        if (run.status == "diverged" and run.epochs <= rung) or (not run.done and run.epochs < rung):
            broken.add(run.setting)
        else:
            curves[run.identity] = read_curves(run.folder)
    sound = [
        replace(run, metrics=_at_epoch(curves[run.identity], 1))
        for run in records
        if run.setting not in broken
    ]
    if not sound:
        return []
    order, keys = Order(sound, objective), defaultdict(list)
    for run in sound:
        own = curves[run.identity]
        kept = _kept_epoch(run, own, min(rung, run.epochs), order)
        keys[run.setting].append(order.key(_at_epoch(own, kept)))
    return sorted(keys, key=lambda setting: [fmean(column) for column in zip(*keys[setting], strict=True)])


def halve(runs: list[Run], search: Halving, train: Train) -> list[Run]:
    """Returns each run's record. Configs compete only with those on the same data."""
    last, objective = max(run.config.trainer.max_epochs for run in runs), runs[0].config.objective
    configs = len({digest(decisive_keys(run.config) | dict.fromkeys(REPEATS)) for run in runs})
    survivors, latest = runs, dict[str, Run]()
    for rung in rungs(configs, last, search):
        on_data, kept = defaultdict(list), set()
        for record in {record.identity: record for record in train(survivors, rung)}.values():
            latest[record.identity] = record
            on_data[record.data].append(record)
        for records in on_data.values():
            entered = len({record.setting for record in records})
            kept.update(_ranked(records, rung, objective)[: math.ceil(entered / search.factor)])
        entered = len({run.setting for run in survivors})
        print(
            f"After {counted(rung, 'epoch')}, the best {len(kept):,} of {entered:,} configs go on", flush=True
        )
        if not (survivors := [run for run in survivors if run.setting in kept]):
            return [latest[run.identity] for run in runs]
    latest |= {record.identity: record for record in train(survivors, None)}
    return [latest[run.identity] for run in runs]
