"""One network from many random starts: the loss is not convex, so they end in different places."""

from chainrule.presets.lesson import Evidence, Lesson, ranked, scores
from chainrule.presets.panels import loss_curves, plane


def teach(evidence: Evidence) -> Lesson:
    runs = ranked(evidence.runs)
    picks = {"best": runs[0], "median": runs[len(runs) // 2], "worst": runs[-1]}
    table = [
        {"restart": place, "seed": run.value("seed")} | evidence.settings(run) | scores(run, "loss", "acc")
        for place, run in picks.items()
    ]
    panels = [loss_curves(f"{len(runs)} restarts", {run.folder.name: run for run in runs})]
    for place in ("best", "worst"):
        panels.append(
            plane(f"The {place}, seed {picks[place].value('seed')}", evidence.trained(picks[place]))
        )
    return Lesson(f"Of {len(runs)} restarts, ranked by validation.", table, panels, across=3)
