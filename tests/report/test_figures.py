import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgb
from PIL import Image
from sklearn import metrics

import chainrule
from chainrule.config.schema import Logging
from chainrule.data import load_dataset
from chainrule.report.figures import new_figure, save_figures
from chainrule.report.leaderboard import Leaderboard
from chainrule.report.ranking import best_runs, read_leaderboard
from chainrule.report.run_figures import confusion_matrix, decision_regions, run_figures
from chainrule.report.sweep_figures import sweep_figures
from chainrule.runs.run import write_curves

AWKWARD = ["=1+1", "<b>", "[red]", "$x$", r"$\nonsense{$", "_x", "猫"]


def cells(figure):
    """The texts of a heat map by row and column."""
    return {
        (int(text.get_position()[1]), int(text.get_position()[0])): text.get_text()
        for text in figure.axes[0].texts
    }


def test_the_confusion_matrix_is_scikit_learns():
    actual, predicted = np.random.default_rng(0).integers(3, size=(2, 200))
    expected = metrics.confusion_matrix(actual, predicted)
    shown = cells(confusion_matrix(actual, predicted, ["a", "b", "c"], ""))
    assert shown == {place: str(count) for place, count in np.ndenumerate(expected)}


def test_decision_regions_take_the_colours_of_their_rows():
    x, y = np.array([[-1, 5], [1, 5], [-1, 9], [1, 9]], np.float32), np.array([0, 1, 0, 0])
    _, axes = new_figure("")
    dots = decision_regions(axes, lambda x: ((x[:, 0] > 0) & (x[:, 1] < 7)).astype(int), x, y, 2)
    (image,) = axes.images
    left, right, bottom, top = image.get_extent()
    for line in dots:
        for across, up in line.get_xydata():
            row, column = (
                int(200 * (up - bottom) / (top - bottom)),
                int(200 * (across - left) / (right - left)),
            )
            assert tuple(image.get_array()[row, column, :3]) == pytest.approx(to_rgb(line.get_color()))


def test_two_keys_get_a_heat_map_of_their_means(store):
    runs = [store({"optim.lr": 9, "model.dropout": 0.5}, status="diverged")]
    for lr, dropout in [(0.2, 0), (0.1, 0.5), (0.1, 0)]:
        for seed in (0, 1):
            runs.append(
                store({"optim.lr": lr, "model.dropout": dropout, "seed": seed}, acc=lr + dropout + seed / 10)
            )
    figures = dict(sweep_figures(Leaderboard(runs)))
    assert list(figures) == ["by_optim.lr", "by_model.dropout", "heat_map"]
    assert cells(figures["heat_map"]) == {
        (0, 0): "0.1500",
        (0, 1): "0.6500",
        (1, 0): "0.2500",
        (2, 1): "diverged",
    }
    _, best, *_ = figures["by_optim.lr"].axes[0].lines
    np.testing.assert_allclose(best.get_xydata(), [[0, 0.65], [1, 0.25]])


def test_a_searched_rate_gets_a_log_scale_and_no_heat_map(store):
    rates = np.geomspace(1e-4, 1, 20).tolist()
    figures = dict(sweep_figures(Leaderboard([store({"optim.lr": lr, "model.dropout": lr}) for lr in rates])))
    assert [figure.axes[0].get_xscale() for figure in figures.values()] == ["log", "log"]


@pytest.fixture
def fitted(train, sweep, tmp_path):
    """A run on a table whose target is y, and its data."""

    def fit(frame, *overrides):
        frame.to_csv(tmp_path / "t.csv", index=False)
        table = "data=table", f"data.path='{tmp_path / 't.csv'}'", "data.target=y"
        train(*table, "model=linear", "logging.figures=false", *overrides)
        (run,) = best_runs(read_leaderboard(sweep), 1)
        return run, load_dataset(run.config.data)

    return fit


def test_labels_are_drawn_as_they_were_written(store, fitted, tmp_path, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).random((70, 2)), columns=["a", "b"]).assign(y=AWKWARD * 10)
    run, dataset = fitted(frame, "trainer.max_epochs=1")
    figures = dict(run_figures([run], lambda _: dataset))
    figures |= dict(sweep_figures(Leaderboard([store({"data.ignore": text}) for text in AWKWARD])))
    assert len(figures) == 3
    warnings.simplefilter("error")
    draw_text = RendererAgg.draw_text

    def record(renderer, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        drawn.add((text, ismath))
        draw_text(renderer, gc, x, y, text, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record)
    for name, figure in figures.items():
        drawn = set()
        save_figures(tmp_path, "group", {name: figure}, Logging(tensorboard=False), "")
        assert drawn >= {(text, False) for text in AWKWARD}


def test_no_figure_is_deleted_and_one_that_is_redrawn_is_kept(tmp_path, logged):
    def save(group, name, classes, figures=True):
        figure = confusion_matrix(np.arange(classes), np.arange(classes), list(map(str, range(classes))), "")
        save_figures(tmp_path, group, {name: figure}, Logging(figures=figures), "")
        return (tmp_path / f"{group}-{name}.png").read_bytes()

    save("kept", "a", 40)
    first = save("redrawn", "old", 2, "pdf")
    paper = (tmp_path / "redrawn-old.pdf").read_bytes()
    assert paper.startswith(b"%PDF") and b"/Type3" not in paper
    assert save("redrawn", "old", 2) == first and not (tmp_path / "earlier").exists()
    save("redrawn", "new", 2)
    assert save("redrawn", "old", 3) != first
    assert {path.read_bytes() for path in (tmp_path / "earlier").iterdir()} == {first, paper}
    assert sorted(path.name for path in tmp_path.glob("*.p??")) == [
        "kept-a.png",
        "redrawn-new.png",
        "redrawn-old.png",
    ]
    events = logged(tmp_path)
    assert events.Tags()["images"] == ["kept/a", "redrawn/new", "redrawn/old"]
    (event,) = events.Images("kept/a")
    assert event.encoded_image_string == (tmp_path / "kept-a.png").read_bytes()
    with Image.open(tmp_path / "kept-a.png") as image:
        assert image.size == (event.width, event.height)


def test_learning_curves_are_means_in_a_band_of_one_deviation(store):
    values, runs = np.random.default_rng(0).random((2, 3, 2, 6)), []  # configs, seeds, tags, epochs
    for config, seed in np.ndindex(2, 3):
        runs.append(store({"optim.lr": config, "seed": seed}, acc=config))
        write_curves(
            runs[-1].folder, dict(zip(["val/loss", "val/acc"], values[config, seed].tolist(), strict=True))
        )
    figure = dict(sweep_figures(Leaderboard(runs)))["curves"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["#1  lr=1", "#2  lr=0"]
    for tag, axes in enumerate(figure.axes):
        for curves, line, band in zip(values[::-1, :, tag], axes.lines, axes.collections, strict=True):
            mean, spread = curves.mean(0), curves.std(0, ddof=1)
            np.testing.assert_allclose(line.get_ydata(), mean)
            edges = np.unique(band.get_paths()[0].vertices[:, 1])
            np.testing.assert_allclose(edges, np.sort([*mean - spread, *mean + spread]))


def test_the_pictures_of_folds_hold_each_row_once(train, sweep):
    train("data.folds=3", "data.fold=0,1,2", "trainer.max_epochs=1", "logging.figures=false")
    runs = best_runs(read_leaderboard(sweep), 3)
    datasets = {run.identity: load_dataset(run.config.data) for run in runs}
    counts = cells(dict(run_figures(runs, lambda run: datasets[run.identity]))["confusion"])
    rows = [len(datasets[run.identity].val) for run in runs]
    assert sum(map(int, counts.values())) == sum(rows)
    right = sum(int(counts[label, label]) for label in range(10))
    assert right == pytest.approx(np.dot(rows, [run.metrics["val/acc"] for run in runs]))


def test_decision_regions_are_in_the_users_units(fitted):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"mass": rng.normal(4000, 500, 60), "latitude": rng.normal(40.7, 1e-4, 60)})
    run, dataset = fitted(frame.assign(y=frame.mass > 4000), "optim.lr=0.3", "trainer.max_epochs=10")
    (axes,) = dict(run_figures([run], lambda _: dataset))["decision_regions"].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("mass", "latitude")
    dots = np.concatenate([line.get_xydata() for line in axes.lines])
    np.testing.assert_allclose(np.sort(dots, 0), np.sort(frame.iloc[dataset.val.rows], 0), rtol=1e-7)
    (image,) = axes.images
    left, right, bottom, _ = image.get_extent()
    edge = pd.DataFrame({"mass": np.linspace(left, right, 200), "latitude": bottom})
    changes = np.diff(chainrule.load(run.folder).predict(edge)).nonzero()[0].tolist()
    assert np.diff(image.get_array()[0, :, 0]).nonzero()[0].tolist() == changes != []
