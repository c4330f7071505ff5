"""From a command's overrides to those of each job: a grid, or the trials of a search.

No study is stored. Draws are seeded and finished runs are skipped, so the same command asks for the same
trials, is told their results at once, and goes on from where it was.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Sweep

from chainrule.config.cluster import Optuna
from chainrule.config.schema import REPEATS
from chainrule.errors import UserError, import_extra
from chainrule.phrases import counted
from chainrule.report.order import Order
from chainrule.runs.run import MAX_RUNS, Run

Launch = Callable[[list[list[str]], int], list[Run]]  # takes jobs' overrides, and the first job's number

MOST_CORNERS = 256
PROGRESS_LINES = 4


def _count(override: Override) -> int:
    if isinstance(sweep := override.value(), RangeSweep):  # counted without being listed, as it may be vast
        span = ((sweep.stop or 0) - (sweep.start or 0)) / sweep.step if sweep.step else 0
        if not math.isfinite(span):
            raise UserError(f"{override.input_line} has no end. Give it finite bounds.")
        count = math.ceil(span)
    else:
        count = sum(1 for _ in override.sweep_iterator()) if override.is_sweep_override() else 1
    if count < 1:
        raise UserError(f"{override.input_line} has no values, so there is nothing to train.")
    return count


def require_few_runs(runs: int, kind: str) -> None:
    if runs > MAX_RUNS:
        way_out = "Sweep fewer values, or use search=random." if kind == "grid" else "Lower search.trials."
        raise UserError(f"This {kind} has {runs:,} runs, and the limit is {MAX_RUNS:,}. {way_out}")


def grid(overrides: Sequence[Override]) -> list[list[str]]:
    """The Cartesian product. Of several overrides of one key, the last counts."""
    last = list({override.get_key_element(): override for override in overrides}.values())
    for override in filter(Override.is_interval_sweep, last):
        raise UserError(
            f"{override.input_line} is an interval, which a grid cannot list. Add search=optuna or random."
        )
    require_few_runs(math.prod(map(_count, last)), "grid")
    return BasicSweeper.split_arguments(last, None)[0]


@dataclass(frozen=True)
class Dimension:
    edges: Sequence[Any]  # every choice, or both ends, which are whole numbers if all draws are
    spell: Callable[[Any], str] = str  # a draw as an override's value
    log: bool = False
    ordered: bool = True

    def draw(self, uniform: float) -> Any:
        """From a number in [0, 1)."""
        if not self.ordered:
            return self.edges[int(uniform * len(self.edges))]
        low, high = self.edges
        end = high + 1 if (whole := isinstance(low, int)) else high
        value = low * (end / low) ** uniform if self.log else (1 - uniform) * low + uniform * end
        return max(low, min(math.floor(value) if whole else value, high))


def _interval(sweep: IntervalSweep, log: bool) -> Dimension:
    """As Hydra defines it, start ≤ x < end."""
    start, end = sweep.start or 0, sweep.end or 0
    if isinstance(sweep.start, int):  # int(interval(...))
        return Dimension([int(start), int(end) - 1], log=log)

    def spell(draw: float) -> str:
        short = float(f"{draw:.6g}")  # to be read in a ranking, and typed again
        return repr(short if start <= short < end else draw)

    return Dimension([float(start), math.nextafter(end, start)], spell, log)


def _range(sweep: RangeSweep, count: int, log: bool) -> Dimension:
    """Unlike a choice, it keeps its order, so that a good value speaks for its neighbours."""
    start, step = sweep.start or 0, sweep.step

    def spell(place: int) -> str:
        value = start + place * step
        return repr(value if isinstance(value, int) else float(f"{value:.12g}"))

    if not log:
        return Dimension([0, count - 1], spell)
    ends = sorted(map(float, [start, start + (count - 1) * step]))
    return Dimension(ends, lambda draw: spell(round((draw - start) / step)), log)


def _dimension(override: Override) -> Dimension:
    sweep, line = override.value(), override.input_line
    tags = sweep.tags if isinstance(sweep, Sweep) else set()
    if unknown := tags - {"log"}:
        raise UserError(f"{line} has the tag {min(unknown)}. The only tag that a search knows is log.")
    if isinstance(sweep, RangeSweep):
        dimension = _range(sweep, _count(override), bool(tags))
    elif isinstance(sweep, IntervalSweep):
        if not -math.inf < (sweep.start or 0) < (sweep.end or 0) < math.inf:
            raise UserError(f"{line} cannot be searched. Give two finite ends, the lower one first.")
        dimension = _interval(sweep, bool(tags))
    elif tags:
        raise UserError(f"{line} puts a choice on a log scale. Tag an interval or a range.")
    else:
        _count(override)
        # Sorted, since shuffle() would change from day to day.
        dimension = Dimension(sorted(set(override.sweep_string_iterator())), ordered=False)
    if tags and dimension.edges[0] <= 0:
        raise UserError(f"{line} has no logarithm at its lower end. Start above 0, or drop the tag.")
    return dimension


class Space:
    """Seeds and folds are not searched, since that would pick a lucky one. Each trial runs them all."""

    def __init__(self, overrides: Sequence[Override]) -> None:
        last = {override.get_key_element(): override for override in overrides}
        self.dimensions = {
            key: _dimension(override)
            for key, override in last.items()
            if override.is_sweep_override() and override.key_or_group not in REPEATS
        }
        self.keys = [key for key, dimension in self.dimensions.items() if len(set(dimension.edges)) > 1]
        if not self.keys:
            raise UserError("There is nothing to search. Add a sweep: 'optim.lr=tag(log,interval(1e-4,1))'.")
        rest = [override for key, override in last.items() if key not in self.dimensions]
        for override in filter(Override.is_interval_sweep, rest):
            raise UserError(f"{override.input_line} repeats each trial, so list it, as in range(4).")
        self.repeats = grid(rest)
        self._order = {key: place for place, key in enumerate(last)}

    def jobs(self, draws: dict[str, Any]) -> list[list[str]]:
        """One trial's overrides for each of its repeats, in the command's order."""
        drawn = [f"{key}={dimension.spell(draws[key])}" for key, dimension in self.dimensions.items()]
        return [
            sorted(repeat + drawn, key=lambda line: self._order[line.partition("=")[0]])
            for repeat in self.repeats
        ]

    def draws(self, trials: int, seed: int) -> list[list[str]]:
        """The jobs of random trials. More trials begin with the same ones, on any version of Python."""
        uniform, dimensions = random.Random(seed).random, sorted(self.dimensions.items())
        points = ({key: dimension.draw(uniform()) for key, dimension in dimensions} for _ in range(trials))
        return [job for point in points for job in self.jobs(point)]

    def corners(self) -> list[list[str]]:
        """The jobs most likely to be refused: at every combination of edges or, if too many, at each edge."""
        edges = {key: dimension.edges for key, dimension in self.dimensions.items()}
        if math.prod(map(len, edges.values())) <= MOST_CORNERS:
            corners = [dict(zip(edges, corner, strict=True)) for corner in itertools.product(*edges.values())]
        else:
            first = {key: draws[0] for key, draws in edges.items()}
            corners = [first | {key: draw} for key, draws in edges.items() for draw in draws]
        return [self.jobs(corner)[0] for corner in corners] + self.jobs(corners[0])[1:]


def _cost(repeats: list[Run], order: Order | None) -> float:
    """In the order of the ranking. A diverged trial is the worst of all, which steers the sampler away."""
    if order is None or any(run.status == "diverged" for run in repeats):
        return math.inf
    metric, loss = map(fmean, zip(*(order.key(run.metrics) for run in repeats), strict=True))
    return metric + 1e-9 * math.atan(loss)  # accuracies often tie, and the sampler goes by order alone


def _describe(best: list[Run], order: Order | None) -> str:
    if not best or order is None:
        return "none has finished"
    return f"best {order.metric} {fmean(run.metrics.get(order.metric, math.nan) for run in best):.4g}"


def _distribution(dimension: Dimension) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not dimension.ordered:
        return CategoricalDistribution(dimension.edges)
    low, high = dimension.edges
    return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, dimension.log)


def optuna_search(space: Space, config: Optuna, objective: str, launch: Launch) -> list[Run]:
    """Optuna's ask and tell, a batch of trials at a time."""
    optuna = import_extra("optuna", "optuna")
    repeats, runs = len(space.repeats), list[Run]()
    each = f", each the mean of {repeats} runs" if repeats > 1 else ""
    print(f"Searching {', '.join(space.keys)} in {counted(config.trials, 'trial')}{each}", flush=True)
    distributions = {key: _distribution(dimension) for key, dimension in space.dimensions.items()}
    lowest, best, verbosity = math.inf, list[Run](), optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=config.seed))
        for first in range(0, config.trials, config.batch):
            done = min(first + config.batch, config.trials)
            trials = [study.ask(distributions) for _ in range(first, done)]
            runs += launch([job for trial in trials for job in space.jobs(trial.params)], len(runs))
            finished = [run for run in runs if run.status == "finished"]
            order = Order(finished, objective) if finished else None
            for number, trial in enumerate(trials, first):
                own = runs[number * repeats : (number + 1) * repeats]
                if not all(run.done for run in own):  # a failure says nothing of the values
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                    continue
                study.tell(trial, cost := _cost(own, order))
                if cost < lowest:
                    lowest, best = cost, own
            if PROGRESS_LINES * first // config.trials < PROGRESS_LINES * done // config.trials:
                print(f"{done:,} of {config.trials:,} trials: {_describe(best, order)}", flush=True)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return runs
