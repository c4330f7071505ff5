"""Presets as commands: composing, overriding and repeating them."""

from pathlib import Path

import numpy as np
import pytest

from chainrule.presets.published import PUBLISHED

ROOT = Path(__file__).parents[2]
EXPERIMENTS = ROOT / "conf" / "experiment"
PRESETS = sorted(path.stem for path in EXPERIMENTS.glob("*.yaml"))


@pytest.fixture
def tiny_mnist(tmp_path):
    """IDX files of noise, in MNIST's shape."""
    rng = np.random.default_rng(0)
    for part, rows in (("train", 120), ("t10k", 40)):
        arrays = {"images-idx3": rng.integers(256, size=(rows, 28, 28)), "labels-idx1": np.arange(rows) % 10}
        for name, values in arrays.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    return tmp_path


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_composes_takes_overrides_and_is_documented(configs, preset):
    runs = configs(f"experiment={preset}", "trainer.max_epochs=1")
    assert len({run.model_dump_json() for run in runs}) == len(runs) > 1
    assert all(run.trainer.max_epochs == 1 and run.logging.lesson for run in runs)
    assert f"`{preset}`" in (ROOT / "docs" / "presets.md").read_text(encoding="utf-8")


def test_every_recipe_on_real_data_has_a_published_figure():
    for preset, figures in PUBLISHED.items():
        assert {path.stem for path in (EXPERIMENTS / preset).glob("*.yaml")} == set(figures) - {None}


def test_the_plain_network_stores_no_less_than_the_tied_one(lesson, tiny_mnist):
    table = lesson("tying", f"data.root='{tiny_mnist}'", "trainer.max_epochs=1").set_index("recipe")
    assert (
        table.loc["hashed", "params"] <= table.loc["plain", "params"] < 1.02 * table.loc["hashed", "params"]
    )
    assert table["published %"].to_dict() == {"plain": 5.91, "hashed": 3.17}


def test_the_restart_that_is_reported_is_the_best_by_validation(lesson, train, tiny_mnist):
    overrides = f"data.root='{tiny_mnist}'", "trainer.max_epochs=2"
    (row,) = lesson("nielsen", *overrides).to_dict("records")
    runs = train("experiment=nielsen", "logging.tensorboard=false", *overrides)
    best = runs.sort_values(["val/acc", "val/loss"], ascending=[False, True]).iloc[0]
    assert row["seed"] == best["seed"]
    assert row["test error %"] == pytest.approx(100 * (1 - best["test/acc"]), abs=0.005)


def test_a_preset_needs_no_multirun_flag_and_repeats_its_lesson_on_a_finished_folder(command):
    first, again = (command("train", "experiment=linear_regression") for _ in range(2))
    assert (first.returncode, first.stderr, again.returncode, again.stderr) == (0, "", 0, "")
    assert "Skipping 3 runs" in again.stdout
    lessons = [run.stdout.partition("The line y")[2] for run in (first, again)]
    assert "0.584483" in lessons[0]
    assert lessons[0] == lessons[1]


def test_a_lesson_that_does_not_fit_its_runs_costs_one_line(train, capsys):
    results = train("logging.lesson=driving", "trainer.max_epochs=1", "logging.figures=false")
    assert list(results["status"]) == ["finished"]
    assert capsys.readouterr().err == (
        "No driving lesson for these runs: it needs data=roads. logging.lesson=null skips it.\n"
    )


def test_without_figures_a_lesson_is_its_table(train, sweep):
    train("experiment=gates", "logging.figures=false")
    assert [path.name for path in (sweep / "summary").glob("lesson*")] == ["lesson.csv"]
