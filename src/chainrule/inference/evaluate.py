"""`chainrule evaluate`: a model's scores on new labelled rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from torch import Tensor

from chainrule.config.schema import Logging
from chainrule.data.files import existing
from chainrule.errors import UserError
from chainrule.inference import breakdown
from chainrule.inference.labelled import Labelled, read_labelled
from chainrule.inference.outcomes import CONFIDENCE, FEWEST_RESAMPLES, Outcomes, intervals
from chainrule.inference.predict import table_form
from chainrule.inference.serving import Served
from chainrule.inference.threshold import Threshold, find_threshold
from chainrule.model import Predictions
from chainrule.phrases import counted, listed
from chainrule.problem import METRICS
from chainrule.report.columns import as_label
from chainrule.report.table import aligned, as_score
from chainrule.runs.files import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_OUTPUTS, SHOWN_MISTAKES, SHOWN_COLUMNS = 20, 5, 12
MISTAKES = 100


@dataclass(frozen=True)
class Evaluation:
    served: Served
    source: Path
    rule: Threshold
    rows: Labelled
    predictions: Predictions
    notes: list[str]  # on the model and the input

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.served.model, self.predictions, self.rows.truth, self.rows.weights)

    @cached_property
    def _own_metrics(self) -> Callable[..., dict[str, Tensor]] | None:
        first = self.served.model.checkpoints[0]
        own = first.config.metrics
        return partial(self.outcomes.own_metrics, first.problem, own) if own else None

    def scores(self) -> dict[str, float]:
        scores, model = self.outcomes.values(), self.served.model
        if model.votes and len(model.checkpoints) > 1:  # shares of a vote are no probabilities
            del scores["loss"]
        own = self._own_metrics() if self._own_metrics else {}
        return scores | {name: float(value) for name, value in own.items()}

    def with_intervals(self) -> pl.DataFrame:
        outcomes, groups = self.outcomes, self.rows.groups
        bounds = intervals(outcomes.metrics, outcomes.resamples(groups))
        if self._own_metrics:
            bounds |= intervals(self._own_metrics, outcomes.resamples(groups, FEWEST_RESAMPLES))
        found = [(name, value, *bounds[name]) for name, value in self.scores().items()]
        return pl.DataFrame(found, ["metric", "value", "low", "high"], orient="row").fill_nan(None)

    def csv(self) -> str:
        return pl.DataFrame([self.scores()]).fill_nan(None).write_csv()

    def importance(self, folder: Path) -> tuple[pl.DataFrame, str]:
        """The table, which is written too, and its metric: the runs' objective, where these rows have it."""
        known = [name for name, value in self.outcomes.values().items() if math.isfinite(value)]
        objective = self.served.board.metric.partition("/")[2]
        metric = objective if objective in known else METRICS[self.served.model.targets.task][1]
        table = breakdown.importance(self.rule, self.rows, metric)
        self._write(folder, "importance", table)
        return table, metric

    def report(self, folder: Path, importance: bool) -> list[str]:
        """Writes the tables and figures, and returns the lines to print."""
        from chainrule.inference.figures import importance_figure
        from chainrule.report.figures import save_figures

        targets, scores = self.served.model.targets, self.with_intervals()
        outputs = breakdown.by_output(self.outcomes, self.predictions, targets)
        worst, mistakes = breakdown.worst_mistakes(self.rows, self.predictions, targets, MISTAKES)
        kind = "targets" if targets.task == "regression" else "classes"
        for name, table in {"metrics": scores, kind: outputs, "mistakes": mistakes}.items():
            self._write(folder, name, table)
        figures = dict(self._figures(outputs, worst, mistakes))

        units = "rows" if self.rows.groups is None else "groups"
        title = f"Scores on {self._caption}, with {CONFIDENCE:.0%} bootstrap intervals over the {units}"
        paragraphs = [self.notes, [title, *_lines(scores)]]
        if targets.outputs > 1:
            paragraphs.append(_lines(outputs, SHOWN_OUTPUTS))
        paragraphs.append(["The worst mistakes", *_lines(mistakes.head(SHOWN_MISTAKES))] * bool(len(worst)))
        if importance:
            table, metric = self.importance(folder)
            figures["importance"] = importance_figure(table, metric, self._caption)
            paragraphs.append(["With one column shuffled", *_lines(table, SHOWN_COLUMNS)])
        source = f"{self.served.runs[0].folder.parent.name}. {self.served.description}"
        save_figures(folder, self._stem, figures, Logging(tensorboard=False), source)
        paragraphs.append(
            [f"Wrote these tables and the figures {listed(figures)} to {folder / self._stem}-*"]
        )
        return [line for lines in paragraphs if lines for line in ("", *lines)][1:]

    @property
    def _stem(self) -> str:
        return self.source.resolve().name.partition(".")[0] or "rows"

    @property
    def _caption(self) -> str:
        noun = (
            "image" if self.rows.place == "file" else "row" if self.rows.weights is None else "weighted row"
        )
        return f"{counted(len(self.rows.truth), noun)} of {as_label(self.source.resolve().name)}"

    def _write(self, folder: Path, name: str, table: pl.DataFrame) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / f"{self._stem}-{name}.csv", table.write_csv().encode())

    def _figures(
        self, outputs: pl.DataFrame, worst: np.ndarray, mistakes: pl.DataFrame
    ) -> Iterator[tuple[str, "Figure"]]:
        from chainrule.inference import figures
        from chainrule.report.run_figures import error_figures

        rows, predictions, targets = self.rows, self.predictions, self.served.model.targets
        caption = self._caption.replace("$", r"\$")
        yield from error_figures(rows.truth, predictions.decisions, targets, caption)
        if targets.task != "regression":
            yield from figures.curve_figures(self.outcomes, predictions, targets, outputs, caption)
        if predictions.probabilities is not None:
            yield "reliability", figures.reliability(rows, predictions.probabilities, targets, caption)
        if rows.prepared[0].ndim == 4 and len(worst) and len(targets.names) == 1:
            features = self.served.model.features[0]
            yield "mistakes", figures.gallery(rows, worst, mistakes, self.source, features, caption)


def evaluate(
    served: Served, source: Path, settings: Sequence[str] = (), threshold: float | str | None = None
) -> Evaluation:
    source, model, rule = existing(source), served.model, find_threshold(served, threshold)
    notes = [*served.lines, *rule.lines]
    rows = read_labelled(model, source, table_form(settings), notes)
    predictions = rule.apply(model.predict_prepared(*rows.prepared))
    if len(unscored := rows.names[predictions.unscored]):
        raise UserError(
            f"The model's scores are not finite for {rows.place} {listed(unscored, 5)} of {source}, as from "
            "extreme values. Mend or remove those rows."
        )
    trained_on = Path(served.runs[0].value("data.path") or "").expanduser()
    if trained_on.name and trained_on.exists() and trained_on.samefile(source) and source.suffix != ".npz":
        notes.append(f"{source} holds the rows that the model trained on, so these scores flatter it")
    return Evaluation(served, source, rule, rows, predictions, notes)


def _lines(table: pl.DataFrame, most: int | None = None) -> list[str]:
    def cells(column: pl.Series) -> list[str]:
        if not column.dtype.is_float():
            return [as_label(value, 48) for value in column]
        values = column.fill_null(math.nan).to_list()
        is_share = 0.01 <= max((abs(value) for value in values if math.isfinite(value)), default=0) <= 1
        return [f"{value:.4f}" if is_share and math.isfinite(value) else as_score(value) for value in values]

    shown = table.head(most or len(table))
    lines = aligned([[as_label(column.name), *cells(column)] for column in shown])
    return lines + [f"and {len(table) - len(shown):,} more"] * (len(shown) < len(table))
