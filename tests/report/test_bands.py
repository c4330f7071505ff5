import numpy as np

from chainrule.report.dashboards import write_bands
from chainrule.runs.run import write_curves


def series(events, tag):
    assert [event.step for event in events.Scalars(tag)] == list(range(1, len(events.Scalars(tag)) + 1))
    return [event.value for event in events.Scalars(tag)]


def test_a_band_is_over_the_runs_still_training_and_counts_them(store, folder, logged):
    curves = np.random.default_rng(0).random((3, 9))
    curves[0, 3:] = curves[1, 6:] = np.nan
    runs = [store({"seed": seed}) for seed in range(3)] + [store({"seed": 3}, status="diverged")]
    for run, curve in zip(runs, [*curves, np.full(2, 1e9)], strict=True):
        write_curves(run.folder, {"val/acc": curve[np.isfinite(curve)].tolist()})
    write_bands(folder, runs)

    (band,) = (folder / "mean").iterdir()
    events = logged(band)
    mean, spread = np.nanmean(curves[:, :6], 0), np.nanstd(curves[:, :6], 0, ddof=1)
    np.testing.assert_allclose(series(events, "val/acc"), mean, atol=1e-6)
    assert series(events, "band/val/acc/mean") == series(events, "val/acc")
    np.testing.assert_allclose(series(events, "band/val/acc/low"), mean - spread, atol=1e-6)
    np.testing.assert_allclose(series(events, "band/val/acc/high"), mean + spread, atol=1e-6)
    assert series(events, "band/runs") == [3, 3, 3, 2, 2, 2]


def test_later_commands_replace_the_mean_runs(store, folder):
    def add(overrides, seeds):
        for seed in range(seeds):
            runs.append(store({**overrides, "seed": seed}))
            write_curves(runs[-1].folder, {"val/acc": [0.5]})
        write_bands(folder, runs)
        return sorted(path.parent.name[:-9] for path in folder.glob("mean/*/*tfevents*"))

    runs = []
    assert add({"optim.lr": 0.1}, 2) == ["lr=0.1"]
    assert add({"optim.lr": 0.2}, 1) == ["lr=0.1"]
    assert add({"optim.lr": 0.3}, 2) == ["lr=0.1", "lr=0.3"]
