"""Predicting a stream of bits: only every third follows from those before it."""

import numpy as np

from chainrule.data.generated.temporal_xor import PERIOD
from chainrule.presets.lesson import Evidence, Lesson, held_out
from chainrule.presets.panels import line_plot

_BITS = ("first (random)", "second (random)", "third (their XOR)")
_SHOWN = 4 * PERIOD  # places in the stream, as in Elman's figure


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("temporal_xor")
    table, lines = [], {}
    for run in evidence.best_of_each:
        test = held_out(run)
        right = run.predict(test.x) == test.y
        for phase, bit in enumerate(_BITS):
            hits = right[test.rows % PERIOD == phase]
            table.append(
                evidence.settings(run.record) | {"bit": bit, "rows": len(hits), "test/acc": hits.mean()}
            )
        errors = [1 - right[test.rows % _SHOWN == place].mean() for place in range(_SHOWN)]
        lines[evidence.name(run.record)] = np.arange(1, _SHOWN + 1), errors
    figure = line_plot("Error along the test stream", lines, "o-", ylabel="share of wrong guesses")
    figure.axes[0].set(xlabel=f"place in each stretch of {_SHOWN} bits", xticks=range(1, _SHOWN + 1))
    return Lesson("How often the next bit is guessed, by its place in its triple.", table, [figure], across=1)
