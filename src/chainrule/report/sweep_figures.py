"""Pictures of a sweep: its best configs' learning curves, and the objective against each key."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from chainrule.report.columns import as_label, as_text, is_number, short_names
from chainrule.report.dashboards import band, stored_curves
from chainrule.report.figures import crowded, heat_map, literal, new_figure, room_for
from chainrule.report.leaderboard import Leaderboard, Repeats

GRID_LEVELS = 16  # a number with more values than this came from a search, and gets a scale
NAMED_LEVELS = 40
CURVES = 5


def sweep_figures(board: Leaderboard) -> Iterator[tuple[str, Figure]]:
    metric = board.metric
    configs = [config for config in board.configs if math.isfinite(config.means.get(metric, math.nan))]
    if sum(len(config.finished) for config in configs) > 1 and (curves := _learning_curves(board)):
        yield "curves", curves
    if len(configs) < 2:
        return
    levels = {key: _levels(board.configs, key) for key in board.keys}
    for key, values in levels.items():
        yield f"by_{re.sub(r'[^A-Za-z0-9_.]', '_', key)}", _against_key(configs, metric, key, values)
    if len(levels) == 2 and all(len(values) <= GRID_LEVELS for values in levels.values()):
        yield "heat_map", _against_both(board, levels)


def _learning_curves(board: Leaderboard) -> Figure | None:
    """The loss, and the objective beside it. None where the curves are lost."""
    best = dict(enumerate(board.configs[:CURVES], 1))
    stored = {rank: runs for rank, config in best.items() if (runs := stored_curves(config.finished))}
    wanted = dict.fromkeys([f"{board.order.split}/loss", board.metric])
    tags = [tag for tag in wanted if all(tag in run for runs in stored.values() for run in runs)]
    if not stored or not tags:
        return None
    # A lone run is taken twice, which gives it a band of no width.
    bands = {rank: band(runs if len(runs) > 1 else runs * 2, tags) for rank, runs in stored.items()}

    title, step = "Learning curves of the best configs: mean ± standard deviation", 5.9  # inches
    figure, axes = new_figure(title, bottom=0.7 + 0.22 * len(bands), right=0.3 + step * (len(tags) - 1))
    for index, tag in enumerate(tags):
        if index:
            axes = figure.add_axes(axes.get_position().translated(step / figure.get_figwidth(), 0).bounds)
        _draw_bands(
            axes, {rank: (means[index], spreads[index]) for rank, (means, spreads, _) in bands.items()}
        )
        axes.set(xlabel="epoch", ylabel=literal(tag, 40))
    keys = dict(zip(short_names(board.keys), board.keys, strict=True)).items()
    settings = {
        rank: ", ".join(f"{name}={as_label(best[rank].value(key))}" for name, key in keys) for rank in bands
    }
    labels = [f"#{rank}  {literal(text, 60 * len(tags))}" for rank, text in settings.items()]
    place = 0.8 / figure.get_figwidth(), 0.15 / figure.get_figheight()
    figure.legend(list(axes.lines), labels, loc=place, frameon=False, fontsize=9)
    return figure


def _draw_bands(axes: Axes, bands: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
    late = []  # the first tenth of the epochs may leave the plot, or it would flatten all the rest
    for rank, (mean, spread) in bands.items():
        epochs, color = np.arange(1, len(mean) + 1), f"C{rank - 1}"
        axes.plot(epochs, mean, "-" if len(mean) > 1 else "o", color=color, zorder=3 - rank / 10)
        axes.fill_between(epochs, mean - spread, mean + spread, color=color, alpha=0.15, linewidth=0)
        late += [*(mean - spread)[len(mean) // 10 :], *(mean + spread)[len(mean) // 10 :]]
    if (finite := [value for value in late if math.isfinite(value)]) and (span := np.ptp(finite)):
        axes.set_ylim(min(finite) - span / 10, max(finite) + span / 10)
    axes.locator_params(nbins=5)
    axes.locator_params("x", integer=True)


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
