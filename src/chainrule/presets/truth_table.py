"""Which gates a network computes, and the region of the plane in which each of its outputs fires."""

from functools import partial

import numpy as np

from chainrule.presets.lesson import Evidence, Lesson
from chainrule.report.run_figures import decision_regions
from chainrule.report.trained import TrainedRun


def teach(evidence: Evidence) -> Lesson:
    evidence.require_data("gates")
    table, panels = [], []
    for run in evidence.best_of_each:
        name, bits = evidence.name(run.record), run.dataset.train.x
        truth = run.dataset.train.y.reshape(len(bits), -1).astype(int)
        for index, gate in enumerate(run.targets.names):
            output = partial(_output, run, index)
            wanted, given = truth[:, index], output(bits)
            table.append(
                evidence.settings(run.record)
                | {"gate": gate, "wanted": _spelled(wanted), "output": _spelled(given)}
                | {"right": "yes" if np.array_equal(wanted, given) else "no"}
            )
            panels.append(decision_regions(output, bits, wanted, ["0", "1"], f"{gate.upper()}: {name}"))
    caption = "Each gate's output for the inputs 00, 01, 10 and 11."
    return Lesson(caption, table, panels, across=len(panels) // len(evidence.configs))


def _output(run: TrainedRun, index: int, x: np.ndarray) -> np.ndarray:
    return run.predict(x).reshape(len(x), -1)[:, index].astype(int)


def _spelled(bits: np.ndarray) -> str:
    return " ".join(map(str, bits))
