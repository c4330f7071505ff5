"""Optuna's ask and tell, a batch of trials at a time.

The study is not stored. Its sampler is seeded and finished runs are skipped, so the same command asks for the
same trials, is told their results at once, and goes on from where it was.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import optuna

from chainrule.config.cluster import Optuna
from chainrule.phrases import counted
from chainrule.report.ranking import Order
from chainrule.runs.run import Run
from chainrule.sweep.space import Space

Launch = Callable[[list[list[str]], int], list[Run]]  # takes jobs' overrides, and the first job's number

PROGRESS_LINES = 4


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _cost(repeats: Sequence[Run]) -> float:
    """In the order of the ranking. A diverged trial is the worst of all, which steers the sampler away."""
    if any(record.status == "diverged" for record in repeats):
        return math.inf
    order = Order(list(repeats))
    metric, loss = map(fmean, zip(*(order.key(record.metrics) for record in repeats), strict=True))
    return metric + 1e-9 * math.atan(loss)  # accuracies often tie, and the sampler goes by order alone


def _describe(best: Sequence[Run]) -> str:
    if not best:
        return "none has finished"
    metric = Order(list(best)).metric
    return f"best {metric} {fmean(record.metrics[metric] for record in best):.4g}"


def search(space: Space, config: Optuna, launch: Launch) -> list[Run]:
    repeats, records = len(space.repeats), list[Run]()
    each = f", each the mean of {repeats} runs" if repeats > 1 else ""
    print(f"Searching {', '.join(space.keys)} in {counted(config.trials, 'trial')}{each}", flush=True)
    distributions = {key: dimension.distribution for key, dimension in space.dimensions.items()}
    lowest, best = math.inf, list[Run]()
    with _quiet_optuna():
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=config.seed))
        for first in range(0, config.trials, config.batch):
            done = min(first + config.batch, config.trials)
            trials = [study.ask(distributions) for _ in range(first, done)]
            batch = launch([job for trial in trials for job in space.jobs(trial.params)], len(records))
            records += batch
            for place, trial in enumerate(trials):
                own = batch[place * repeats : (place + 1) * repeats]
                if not all(record.done for record in own):  # a failure says nothing of the values
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                    continue
                study.tell(trial, cost := _cost(own))
                if cost < lowest:
                    lowest, best = cost, own
            if PROGRESS_LINES * first // config.trials < PROGRESS_LINES * done // config.trials:
                print(f"{done:,} of {config.trials:,} trials: {_describe(best)}", flush=True)
    return records
