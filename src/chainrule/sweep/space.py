"""From a command's overrides to the space that Optuna searches."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Sweep
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from chainrule.config.schema import REPEATS
from chainrule.errors import UserError
from chainrule.sweep.grid import count_choices, expand

MOST_CORNERS = 256


@dataclass(frozen=True)
class Dimension:
    distribution: BaseDistribution
    edges: Sequence[Any]  # the draws most likely to be refused: both ends, or every choice
    spell: Callable[[Any], str] = str  # a draw as an override's value


def _interval(sweep: IntervalSweep, log: bool) -> Dimension:
    """As Hydra defines it, start ≤ x < end."""
    start, end = sweep.start or 0, sweep.end or 0
    if isinstance(sweep.start, int):  # int(interval(...))
        return Dimension(IntDistribution(int(start), int(end) - 1, log), [int(start), int(end) - 1])

    def spell(draw: float) -> str:
        short = float(f"{draw:.6g}")  # to be read in a ranking, and typed again
        return repr(short if start <= short < end else draw)

    last = math.nextafter(end, start)
    return Dimension(FloatDistribution(start, last, log), [start, last], spell)


def _range(sweep: RangeSweep, count: int, log: bool) -> Dimension:
    """Unlike a choice, it keeps its order, so that a good value speaks for its neighbours."""
    start, step = sweep.start or 0, sweep.step

    def spell(place: int) -> str:
        value = start + place * step
        return repr(value if isinstance(value, int) else float(f"{value:.12g}"))

    if not log:
        return Dimension(IntDistribution(0, count - 1), [0, count - 1], spell)
    low, high = sorted([start, start + (count - 1) * step])
    return Dimension(
        FloatDistribution(low, high, log), [low, high], lambda x: spell(round((x - start) / step))
    )


def _dimension(override: Override) -> Dimension:
    sweep, line = override.value(), override.input_line
    tags = sweep.tags if isinstance(sweep, Sweep) else set()
    if unknown := tags - {"log"}:
        raise UserError(f"{line} has the tag {min(unknown)}. The only tag that a search knows is log.")
    if not isinstance(sweep, IntervalSweep | RangeSweep):
        if tags:
            raise UserError(f"{line} puts a choice on a log scale. Tag an interval or a range.")
        count_choices(override)
        choices = sorted(set(override.sweep_string_iterator()))  # shuffle() would change from day to day
        return Dimension(CategoricalDistribution(choices), choices)
    if isinstance(sweep, IntervalSweep) and not -math.inf < (sweep.start or 0) < (sweep.end or 0) < math.inf:
        raise UserError(f"{line} cannot be searched. Give two finite ends, the lower one first.")
    try:
        if isinstance(sweep, IntervalSweep):
            return _interval(sweep, bool(tags))
        return _range(sweep, count_choices(override), bool(tags))
    except ValueError:
        raise UserError(
            f"{line} has no logarithm at its lower end. Start above 0, or drop the tag."
        ) from None


class Space:
    """Seeds and folds are not searched, since that would pick a lucky one. Each trial runs them all."""

    def __init__(self, overrides: Sequence[Override]) -> None:
        last = {override.get_key_element(): override for override in overrides}
        self.dimensions = {
            key: _dimension(override)
            for key, override in last.items()
            if override.is_sweep_override() and override.key_or_group not in REPEATS
        }
        self.keys = [key for key, dimension in self.dimensions.items() if not dimension.distribution.single()]
        if not self.keys:
            raise UserError(
                "search=optuna has nothing to search. Add a sweep: 'optim.lr=tag(log,interval(1e-4,1))'."
            )
        rest = [override for key, override in last.items() if key not in self.dimensions]
        for override in rest:
            if override.is_interval_sweep():
                raise UserError(f"{override.input_line} repeats each trial, so list it, as in range(4).")
        self.repeats = expand(rest)
        self._order = {key: place for place, key in enumerate(last)}

    def jobs(self, draws: dict[str, Any]) -> list[list[str]]:
        """One trial's overrides for each of its repeats, in the command's order."""
        drawn = [f"{key}={dimension.spell(draws[key])}" for key, dimension in self.dimensions.items()]
        return [
            sorted(repeat + drawn, key=lambda line: self._order[line.partition("=")[0]])
            for repeat in self.repeats
        ]

    def corners(self) -> list[list[str]]:
        """Jobs at every combination of edges or, where those are too many, at each edge on its own."""
        edges = {key: dimension.edges for key, dimension in self.dimensions.items()}
        if math.prod(map(len, edges.values())) <= MOST_CORNERS:
            corners = [dict(zip(edges, corner, strict=True)) for corner in itertools.product(*edges.values())]
        else:
            first = {key: draws[0] for key, draws in edges.items()}
            corners = [first | {key: draw} for key, draws in edges.items() for draw in draws]
        return [self.jobs(corner)[0] for corner in corners] + self.jobs(corners[0])[1:]
