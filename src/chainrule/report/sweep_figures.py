"""Pictures of a sweep: the ranking metric against each key that varies."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from chainrule.report.columns import as_text, is_number
from chainrule.report.figures import crowded, heat_map, literal, new_figure, room_for
from chainrule.report.leaderboard import Leaderboard, Repeats

GRID_LEVELS = 16  # a number with more values than this came from a search, and gets a scale
NAMED_LEVELS = 40


def sweep_figures(board: Leaderboard) -> Iterator[tuple[str, Figure]]:
    metric = board.metric
    configs = [config for config in board.configs if math.isfinite(config.means.get(metric, math.nan))]
    if len(configs) < 2:
        return
    levels = {key: _levels(board.configs, key) for key in board.keys}
    for key, values in levels.items():
        yield f"by_{re.sub(r'[^A-Za-z0-9_.]', '_', key)}", _against_key(configs, metric, key, values)
    if len(levels) == 2 and all(len(values) <= GRID_LEVELS for values in levels.values()):
        yield "heat_map", _against_both(board, levels)


def _levels(configs: list[Repeats], key: str) -> list[Any]:
    """A key's values, numbers in rising order and before the rest."""
    values = {as_text(value := config.value(key)): value for config in configs}.values()
    return sorted(values, key=lambda each: (0, each) if is_number(each) else (1, len(str(each)), str(each)))


def _against_key(configs: list[Repeats], metric: str, key: str, levels: list[Any]) -> Figure:
    title, scores = f"{metric} against {literal(key, 40)}", [config.means[metric] for config in configs]
    if len(levels) > GRID_LEVELS and all(map(is_number, levels)):
        figure, axes = new_figure(f"{title}\neach dot is a config")
        axes.plot([config.value(key) for config in configs], scores, ".")
        if levels[0] > 0 and levels[-1] / levels[0] > 50:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
    else:
        step = math.ceil(len(levels) / NAMED_LEVELS)
        labels = [literal(level) for level in levels[::step]]
        upright = crowded(labels, 5.0)
        figure, axes = new_figure(
            f"{title}\nblue: the best config at each value ± standard deviation; grey: the others",
            bottom=room_for(labels) if upright else 0.6,
        )
        place = {as_text(level): index for index, level in enumerate(levels)}
        places = [place[as_text(config.value(key))] for config in configs]
        axes.plot(places, scores, ".", color="darkgrey")
        # Configs come best first, so in reverse the best at each place is the last to be stored.
        best = dict(sorted(dict(zip(places[::-1], configs[::-1], strict=True)).items()))
        means, spreads = zip(*((c.means[metric], c.spread(metric) or 0) for c in best.values()), strict=True)
        axes.errorbar(list(best), means, spreads, fmt="o-" if all(map(is_number, levels)) else "o")
        axes.set_xticks(range(0, len(levels), step), labels, rotation=90 if upright else 0)
        axes.set_xlim(-0.5, len(levels) - 0.5)
    axes.locator_params("y", nbins=5)
    axes.set(xlabel=literal(key, 40), ylabel=metric)
    return figure


def _against_both(board: Leaderboard, levels: dict[str, list[Any]]) -> Figure:
    metric = board.metric
    rows, columns = ([as_text(value) for value in values] for values in levels.values())
    row_key, column_key = levels
    costs = np.full((len(rows), len(columns)), np.inf)
    texts = [[""] * len(columns) for _ in rows]
    for config in board.configs:
        row = rows.index(as_text(config.value(row_key)))
        column = columns.index(as_text(config.value(column_key)))
        costs[row, column] = board.order.key(config.means)[0]
        texts[row][column] = f"{config.means[metric]:#.4g}" if config.finished else config.runs[0].status

    # Shaded by rank, so that one config that failed to learn does not leave all others the same colour.
    ranks = np.where(np.isfinite(costs), np.searchsorted(np.unique(costs), costs), np.nan)
    down, across = ([literal(value) for value in values] for values in levels.values())
    title = f"mean {metric}\nshaded by rank, darker is better"
    figure, axes = heat_map(title, -ranks, texts, down, across, "YlGnBu")
    axes.set(xlabel=literal(column_key, 40), ylabel=literal(row_key, 40))
    return figure
