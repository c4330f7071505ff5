"""The regions that each network can cut from the plane."""

from chainrule.presets.lesson import Evidence, Lesson, scores
from chainrule.presets.panels import plane


def teach(evidence: Evidence) -> Lesson:
    table, panels = [], []
    for run, repeats in zip(evidence.best_of_each, evidence.configs, strict=True):
        accuracies = scores(run.record, "acc")
        table.append(evidence.settings(run.record) | {"restarts": len(repeats)} | accuracies)
        tag, accuracy = list(accuracies.items())[-1]
        panels.append(plane(f"{evidence.name(run.record)}\n{tag} {accuracy:.1%}", run))
    return Lesson("The accuracy of each network's best restart.", table, panels, across=3)
