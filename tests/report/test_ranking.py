import itertools
import math

import pytest

from chainrule.errors import UserError
from chainrule.report.leaderboard import Leaderboard
from chainrule.report.ranking import best_runs, left_out_lines, read_leaderboard, read_runs


def served_runs(folder, data=1):
    return read_leaderboard(folder, data).winner()


def left_out_note(folder, data=1):
    return "\n".join(left_out_lines(read_runs(folder)[0], data)) or None


def test_the_validation_metric_ranks_and_the_loss_breaks_ties(store, folder):
    third = store({"seed": 0}, acc=0.8, val_loss=0.1)
    second = store({"seed": 1}, acc=0.9, val_loss=0.4)
    first = store({"seed": 2}, acc=0.9, val_loss=0.3)
    undefined = store({"seed": 3}, acc=math.nan)
    store({"seed": 4}, status="diverged")
    assert [run.folder for run in best_runs(read_leaderboard(folder), 9)] == [
        run.folder for run in (first, second, third, undefined)
    ]
    assert best_runs(read_leaderboard(folder), 1) == [first]
    assert best_runs(read_leaderboard(third.folder), 3) == [third]


def test_losses_of_different_functions_break_no_ties(store, folder):
    first = store({"loss": "cross_entropy"}, val_loss=0.5)
    store({"loss": "quadratic"}, val_loss=0.01, loss="quadratic")
    assert best_runs(read_leaderboard(folder), 1) == [first]


def test_a_lower_error_is_better(store, folder):
    runs = [
        store({"seed": seed}, task="regression", metrics={"val/loss": 1.0, "val/rmse": rmse})
        for seed, rmse in enumerate([3.0, 2.0, 4.0])
    ]
    assert best_runs(read_leaderboard(folder), 1) == [runs[1]]


def test_the_training_metric_ranks_only_where_no_run_was_validated(store, folder):
    store({"seed": 0}, metrics={"train/loss": 0.1, "train/acc": 0.9})
    fitted = store({"seed": 1}, metrics={"train/loss": 0.2, "train/acc": 1.0})
    assert best_runs(read_leaderboard(folder), 1) == [fitted]
    validated = store({"seed": 2}, acc=0.5)
    assert best_runs(read_leaderboard(folder), 1) == [validated]


def test_only_runs_on_the_data_last_trained_on_are_ranked(store, folder):
    store({"seed": 0}, acc=1.0, data="old")
    assert left_out_note(folder) is None
    latest = store({"seed": 0}, acc=0.5, data="new")
    assert best_runs(read_leaderboard(folder), 5) == [latest]
    assert left_out_note(folder).startswith("1 run is left out")


@pytest.mark.parametrize(("repeat", "served"), [("seed", [1]), ("data.fold", [1, 2, 0])])
def test_the_config_with_the_best_mean_wins_and_not_the_luckiest_run(store, repeat, served):
    lucky = [store({"optim.lr": 0.1, repeat: n}, acc=acc) for n, acc in enumerate([0.99, 0.5, 0.5])]
    steady = [store({"optim.lr": 0.2, repeat: n}, acc=acc) for n, acc in enumerate([0.8, 0.9, 0.85])]
    assert Leaderboard(lucky + steady).winner() == [steady[n] for n in served]


def test_each_data_set_has_its_served_runs(store, folder):
    old, new = store({}, acc=1.0, data="old"), store({}, acc=0.5, data="new")
    assert (served_runs(folder), served_runs(folder, data=2)) == ([new], [old])
    assert "split of --data 2 are ranked" in left_out_note(folder, data=2)


def test_an_ensemble_takes_each_fold_of_the_winner_once(store, folder):
    for lr, seed, fold in itertools.product((0.1, 0.2), range(2), range(3)):
        store({"optim.lr": lr, "seed": seed, "data.fold": fold}, acc=fold / 4 + lr / 10 + seed / 100)
    taken = [
        [run.value(key) for key in ("optim.lr", "seed", "data.fold")]
        for run in best_runs(read_leaderboard(folder), 7)
    ]
    assert taken == [*([0.2, seed, fold] for seed in (1, 0) for fold in (2, 1, 0)), [0.1, 1, 2]]


def two_classes(acc, auc):
    return {"val/loss": 0.5, "val/acc": acc, "val/auc": auc}


@pytest.mark.parametrize("without", [{"val/loss": 0.5, "val/acc": 0.1}, two_classes(0.1, math.nan)])
def test_auc_ranks_two_classes_while_every_run_has_one(store, folder, without):
    accurate = store({"optim.lr": 0.1}, metrics=two_classes(0.9, 0.6))
    sorts_well = store({"optim.lr": 0.2}, metrics=two_classes(0.8, 0.7))
    assert served_runs(folder) == [sorts_well]
    store({"optim.lr": 0.3}, metrics=without)
    assert served_runs(folder) == [accurate]
    assert "no AUC" in read_leaderboard(folder).order.note


@pytest.mark.parametrize(("maximize", "best"), [(True, 0.3), (False, 0.1)])
def test_a_users_metric_ranks_in_its_own_direction(store, folder, maximize, best):
    for value in (0.2, 0.1, 0.3):
        metrics = {"val/loss": 0.5, "val/acc": 0.5, "val/own": value}
        store({"optim.lr": value, "objective": "val/own"}, metrics=metrics, maximize={"val/own": maximize})
    assert served_runs(folder)[0].value("optim.lr") == best


def test_a_stored_objective_that_cannot_rank_leaves_the_folder_usable(store, folder):
    accurate = store({"loss": "hinge"}, acc=0.9, loss="hinge")
    store({"objective": "val/loss"}, acc=0.8, val_loss=0.01)
    assert served_runs(folder) == [accurate]
    assert read_leaderboard(folder).order.note.startswith("objective=val/loss is passed over.")


def test_a_folder_with_nothing_to_rank_is_refused(store, folder):
    with pytest.raises(UserError, match="is not a folder"):
        best_runs(read_leaderboard(folder / "misspelt"), 1)
    with pytest.raises(UserError, match="holds no runs"):
        best_runs(read_leaderboard(folder), 1)
    store({"seed": 0}, status="diverged")
    with pytest.raises(UserError, match="no finished run, only diverged"):
        best_runs(read_leaderboard(folder), 1)
    with pytest.raises(UserError, match=f"holds no runs.*{folder.name}"):
        best_runs(read_leaderboard(folder.parent), 1)
