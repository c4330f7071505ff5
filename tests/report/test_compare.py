import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from chainrule.errors import UserError
from chainrule.report.compare import compare
from chainrule.report.notes import key_importance
from chainrule.report.ranking import read_leaderboard
from chainrule.runs.run import OUTDATED


@pytest.fixture
def printed(folder, capsys):
    def printed(**options):
        compare(folder, **options)
        return capsys.readouterr().out

    return printed


@pytest.fixture
def table(printed):
    return lambda **options: pd.read_csv(io.StringIO(printed(csv=True, **options)))


@pytest.fixture
def accuracies(store):
    """Seeds differ by far more than configs do, so only a paired test can tell that lr=0.3 is worse."""
    rng = np.random.default_rng(0)
    luck = rng.normal(0.8, 0.05, 6)
    noise = rng.normal(0, 0.002, 6)
    accuracies = {0.3: luck - 0.01 + noise, 0.1: luck, 0.2: luck - 0.001 + 4 * (noise - noise.mean())}
    for lr, values in accuracies.items():
        for seed in rng.permutation(6).tolist():
            store({"optim.lr": lr, "seed": seed}, acc=values[seed], val_loss=1 - lr)
    return accuracies


def test_means_spreads_and_p_values_match_numpy_and_scipy(accuracies, table):
    rows = table()
    assert rows["optim.lr"].tolist() == [0.1, 0.2, 0.3]
    assert "seed" not in rows
    values = np.array([accuracies[lr] for lr in rows["optim.lr"]])
    np.testing.assert_allclose(rows["val/acc"], values.mean(1))
    np.testing.assert_allclose(rows["test/acc"], 1 - values.mean(1))
    np.testing.assert_allclose(rows["val/acc_std"], values.std(1, ddof=1))
    expected = [np.nan, *(stats.ttest_rel(values[0], other).pvalue for other in values[1:])]
    np.testing.assert_allclose(rows["p_value"], expected)


def test_the_table_says_which_configs_cannot_be_told_from_the_best(accuracies, printed):
    text = printed()
    best = accuracies[0.1]
    assert re.search(rf"^1 +0.1 +6 +{best.mean():.4f} ± {best.std(ddof=1):.4f}", text, re.MULTILINE)
    assert re.search(r"^2 +0.2 .* unclear, p=", text, re.MULTILINE)
    assert re.search(r"^3 +0.3 .* worse, p<", text, re.MULTILINE)
    assert "#2 cannot be told from the best" in text


def test_another_metric_and_fewer_rows_can_be_asked_for(accuracies, table):
    assert table(metric="val/loss", top=2)["optim.lr"].tolist() == [0.3, 0.2]
    assert table(metric="loss", top=1)["optim.lr"].tolist() == [0.3]


def test_folds_are_paired_as_seeds_are(store, table):
    scores = {0.1: [0.9, 0.7, 0.8], 0.2: [0.85, 0.69, 0.78]}
    for lr, values in scores.items():
        for fold, acc in enumerate(values):
            store({"optim.lr": lr, "data.fold": fold}, acc=acc)
    assert table()["p_value"][1] == pytest.approx(stats.ttest_rel(*scores.values()).pvalue)


def test_equal_results_are_a_tie(store, table):
    for lr in (0.1, 0.2):
        for seed in range(3):
            store({"optim.lr": lr, "seed": seed}, acc=1.0)
    assert table()["p_value"][1] == 1


def test_the_loss_decides_between_means_that_differ_only_by_rounding(store, table):
    for lr, scores in {0.2: (0.1, 0.2, 0.3), 0.1: (0.3, 0.2, 0.1)}.items():
        for seed, acc in enumerate(scores):
            store({"optim.lr": lr, "seed": seed}, acc=acc, val_loss=lr)
    assert table()["optim.lr"].tolist() == [0.1, 0.2]


def test_one_seed_cannot_tell(store, printed):
    store({"optim.lr": 0.1}, acc=0.9)
    store({"optim.lr": 0.2}, acc=0.1)
    text = printed()
    assert "One seed cannot tell" in text
    assert "±" not in text and "worse" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "test/acc"}, "test rows, which only report"),
        ({"metric": "val/accuracy"}, "Did you mean val/acc?"),
        ({"metric": "val/loss"}, r"different loss functions \(cross_entropy, hinge\)"),
        ({"top": 0}, "1 or more"),
    ],
)
def test_a_ranking_that_would_mislead_is_refused(store, folder, options, message):
    for loss in ("cross_entropy", "hinge"):
        store({"loss": loss}, loss=loss)
    with pytest.raises(UserError, match=message):
        compare(folder, **options)


def test_runs_on_other_data_are_left_out_openly(store, printed, table):
    store({"optim.lr": 0.1}, acc=1.0, data="old")
    store({"optim.lr": 0.2}, acc=0.5)
    assert "1 run is left out" in printed()
    assert table()["val/acc"].tolist() == [0.5]


def test_unfinished_runs_are_listed_and_never_rank(store, printed, table):
    diverged = store({"optim.lr": 9.0}, status="diverged", note="Not finite in epoch 2.")
    failed = store({"optim.lr": 0.1, "seed": 1}, status="failed", note="KeyError: 'x'")
    store({"optim.lr": 0.1}, acc=0.2)
    text = printed()
    assert f"Diverged (1):\n  {diverged.note}\n    {diverged.folder.name}\n" in text
    assert f"Failed (1):\n  {failed.note}\n    {failed.folder.name}\n" in text
    assert re.search(r"^1 +0.1 +1 of 2 +0.2000 .*\n- +9 +0 of 1 +- +-$", text, re.MULTILINE)
    assert table()[["optim.lr", "runs", "finished"]].values.tolist() == [[0.1, 2, 1], [9, 1, 0]]


def test_a_sweep_with_no_finished_run_lists_its_runs_and_fails(store, folder, capsys):
    run = store({"optim.lr": 9.0}, status="diverged")
    with pytest.raises(UserError, match="nothing to rank"):
        compare(folder)
    assert run.folder.name in capsys.readouterr().out


def test_a_damaged_record_is_named_and_costs_no_other_run(store, folder, capsys):
    damaged, _ = store({"seed": 0}), store({"seed": 1})
    (damaged.folder / "run.json").write_text('{"format": 1, "iden')
    compare(folder)
    output = capsys.readouterr()
    assert "1 run of 1 config" in output.out
    assert damaged.folder.name in output.err


def test_users_text_stays_text(store, printed):
    texts = ["=1+1", "<b>", "[red]", "$x$", "a,b"]
    for text in (*texts, "\x1b[2J"):
        store({"data.ignore": text})
    assert all(text in printed() for text in texts)
    assert "\x1b" not in printed()
    assert [line.split(",1,1,")[0] for line in printed(csv=True).splitlines()[1:6]] == [
        "'=1+1",
        "<b>",
        "[red]",
        "$x$",
        '"a,b"',
    ]


def test_the_printed_commands_open_the_best_configs_or_all(store, folder, capsys):
    runs = [store({"optim.lr": lr, "seed": seed}, acc=lr) for lr in (0.1, 0.2, 0.3) for seed in range(2)]
    awkward = folder.rename(folder.with_name("it's $HOME; x"))
    for top, expected in ((2, runs[2:]), (1, runs[4:])):
        compare(awkward, top=top)
        best, every = (shlex.split(line) for line in re.findall("tensorboard .*", capsys.readouterr().out))
        assert every == ["tensorboard", "--logdir", str(awkward)]
        linked = {link.resolve() for link in Path(best[2]).iterdir()}
        assert linked == {awkward / run.folder.name for run in expected}


def test_a_large_sweep_prints_a_short_table_without_heavy_imports(store, folder):
    rng = np.random.default_rng(0)
    for index in range(500):
        keys = {
            "optim.lr": rng.random() / 1e3,
            "model.dropout": rng.random(),
            "model.input_dropout": rng.random(),
        }
        for seed in range(2):
            outcome = {"status": "diverged"} if index % 5 == 0 else {"acc": rng.random()}
            store({**keys, "seed": seed}, **outcome)
    script = (
        "import pathlib, sys; from chainrule.report.compare import compare;"
        "compare(pathlib.Path(sys.argv[1]));"
        "assert not {'torch', 'matplotlib', 'pandas', 'scipy.stats'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stdout.splitlines() if not re.search("--logdir|^Winner", line)]
    assert len(lines) < 50
    assert max(map(len, lines)) <= 100
    assert "480 more" in result.stdout


def test_a_lucky_single_seed_on_top_does_not_hide_the_other_tests(accuracies, store, printed):
    store({"optim.lr": 0.5}, acc=1.0)
    text = printed()
    assert "One seed cannot tell whether the best beats #2 to #4" in text
    assert "#2 is the best of those with several seeds.\n#3 cannot be told from #2" in text


def test_a_config_that_wins_on_the_shared_seeds_is_not_called_worse(store, printed):
    for lr, scores in {0.1: [0.5, 0.51, 0.52, 0.99, 0.99], 0.2: [0.6, 0.62, 0.61]}.items():
        for seed, acc in enumerate(scores):
            store({"optim.lr": lr, "seed": seed}, acc=acc, val_loss=1 - acc)
    for metric in ("acc", "loss"):
        text = printed(metric=metric)
        assert re.search(r"^2 +0.2 .* better, p=", text, re.MULTILINE)
        assert "the best loses to #2" in text and "beats" not in text


@pytest.mark.parametrize(("seeds", "verdict"), [(2, "unclear"), (5, "worse")])
def test_equal_gaps_are_no_proof_with_two_seeds(store, printed, seeds, verdict):
    for lr, right in {0.1: 46, 0.2: 45}.items():
        for seed in range(seeds):
            store({"optim.lr": lr, "seed": seed}, acc=(right + seed) / 51)
    assert f"{verdict}, p=" in printed()


def test_each_body_of_data_is_named_and_can_be_ranked(store, printed, table):
    birds = {"data.path": "files/birds.csv", "data.target": "species", "data.val_fraction": 0.1}
    store(birds, acc=0.1, data="edited since")
    store(birds | {"data.val_fraction": 0.3}, acc=0.2, data="other split")
    store(birds | {"data.target": "sex"}, acc=0.3, data="other target")
    store(birds, acc=0.4)
    assert (
        "  1  ranked:   birds.csv, target species, data.val_fraction=0.1 (1 run)\n"
        "  2  left out: birds.csv, target sex (1 run)\n"
        "  3  left out: birds.csv, target species, data.val_fraction=0.3 (1 run)\n"
        "  4  left out: birds.csv, target species, data.val_fraction=0.1, with other contents (1 run)\n"
    ) in printed()
    assert "2  ranked:   birds.csv, target sex" in printed(data=2)
    assert [table(data=number)["val/acc"].item() for number in (1, 2, 3, 4)] == [0.4, 0.3, 0.2, 0.1]
    with pytest.raises(UserError, match=r"no --data 5. Choose from 1 \(birds.csv"):
        printed(data=5)


@pytest.mark.parametrize(("key", "value"), [("init_from", "earlier"), ("data.train_size", 20)])
def test_losses_on_different_target_scales_do_not_rank(store, table, key, value):
    for overrides, loss, rmse in (({}, 0.2, 3.0), ({key: value}, 0.1, 4.0)):
        store(overrides, task="regression", metrics={"val/loss": loss, "val/rmse": rmse})
    assert table()["val/rmse"].tolist() == [3, 4]
    assert key in table()
    with pytest.raises(UserError, match=f"differ in {key}.*--metric val/rmse"):
        table(metric="loss")


def test_pruned_runs_are_counted_and_never_rank(store, printed, table):
    store({"optim.lr": 0.1}, acc=0.5)
    for lr in (0.2, 0.3):
        store({"optim.lr": lr}, status="pruned", metrics={"val/loss": 0.1, "val/acc": 0.9})
    assert table()["optim.lr"].tolist() == [0.1]
    assert "1 run of 1 config" in printed() and "pruned 2 more runs" in printed()


def test_a_run_that_diverged_late_ranks_and_is_named(store, printed):
    late = store({"optim.lr": 0.1}, acc=0.9, note="the loss was not finite in epoch 9")
    store({"optim.lr": 0.2}, acc=0.8)
    assert (
        f"Diverged late, and ranked by an earlier epoch (1):\n  {late.note}\n    {late.folder.name}"
        in printed()
    )
    assert f"Winner: {late.folder}\nIt diverged" in printed()


@pytest.mark.parametrize(
    ("task", "metrics", "baseline", "beaten"),
    [
        ("classification", {"val/acc": 0.96}, {"val/acc": 0.9479}, True),
        ("classification", {"val/acc": 0.9479 + 1e-8}, {"val/acc": 0.9479}, False),
        ("classification", {"val/acc": 0.9479, "val/auc": 0.8}, {"val/acc": 0.9479, "val/auc": 0.5}, False),
        ("regression", {"val/rmse": 2.0}, {"val/rmse": 3.0}, True),
        ("regression", {"val/rmse": 3.5}, {"val/rmse": 3.0}, False),
    ],
)
def test_the_winner_is_held_against_always_guessing(store, printed, task, metrics, baseline, beaten):
    store({}, task=task, metrics={"val/loss": 1, **metrics}, baseline=baseline)
    text = " ".join(printed().split())
    assert "Always guessing" in text and all(f"{tag} {value:.4f}" in text for tag, value in baseline.items())
    assert ("does not beat" not in text) == beaten


def test_runs_without_a_baseline_show_none(accuracies, printed):
    assert "guessing" not in printed()


@pytest.mark.parametrize(
    ("rates", "keys", "shown"),
    [
        ((0.1, 0.2), {}, False),
        ((0.1,), {}, True),  # nothing is chosen
        ((0.1, 0.2), {"data.test_path": "test.csv"}, True),
        ((0.1, 0.2), {"data.name": "mnist"}, True),
    ],
)
def test_no_test_mean_is_shown_whose_rows_took_part_in_the_choice(store, printed, rates, keys, shown):
    for lr in rates:
        for seed in range(2):
            store({"optim.lr": lr, "data.split_seed": seed, **keys})
    for form in ({}, {"csv": True}, {"markup": "markdown"}, {"markup": "latex"}):
        assert ("test/acc" in printed(**form)) == shown
    assert ("No test means" in printed()) != shown


def test_a_grid_of_many_keys_says_which_mattered(store, folder, printed):
    rng = np.random.default_rng(0)
    for lr, dropout, l2 in np.ndindex(4, 3, 3):
        store(
            {"optim.l2": l2, "model.dropout": dropout, "optim.lr": lr}, acc=lr + dropout + rng.normal(0, 0.1)
        )
    board = read_leaderboard(folder)
    shares = key_importance(board)
    assert list(shares) == ["optim.lr", "model.dropout", "optim.l2"]
    for key in ("optim.lr", "model.dropout"):
        ranks = pd.Series(range(36)).groupby([config.value(key) for config in board.configs])
        f, levels = stats.f_oneway(*(group for _, group in ranks)).statistic, ranks.ngroups
        assert shares[key] == pytest.approx((f - 1) / (f + (36 - levels) / (levels - 1)))  # Kelley's ε²
    assert f"optim.lr {shares['optim.lr']:.0%}" in " ".join(printed().split())


def test_a_searched_key_that_got_runs_pruned_mattered(store, folder):
    for lr, dropout, l2 in np.random.default_rng(0).random((60, 3)).tolist():
        outcome = {"acc": 0.9} if lr < 0.3 else {"status": "pruned", "epochs": 3 if lr < 0.6 else 1}
        store({"optim.l2": l2, "model.dropout": dropout, "optim.lr": lr}, **outcome)
    shares = key_importance(read_leaderboard(folder))
    assert shares.pop("optim.lr") > 0.8 and max(shares.values()) < 0.2


def test_markdown_shows_users_text_as_it_was_written(store, printed):
    texts = ["a|b", "<b>x</b>", "[x](y)", "*x* _y_ `z`", "&amp;", "\\", "~~x~~", "long" * 20]
    for text in texts:
        store({"data.ignore": text})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(printed(markup="markdown"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells][1::5] == ["data.ignore", *texts]


def test_latex_runs_no_command_of_the_users(store, printed):
    for text in ("\\input{x}", "5% & $_#^~--"):
        for seed in range(2):
            store({"data.ignore": text, "seed": seed})
    first, *_, one, other, _, last = printed(markup="latex").splitlines()
    assert (first, last) == (r"\begin{tabular}{llllll}", r"\end{tabular}")
    assert [[cell.strip() for cell in row.split(" & ")][1:4] for row in (one, other)] == [
        [r"\textbackslash{}input\{x\}", "2", r"0.9000 $\pm$ 0.0000"],
        [r"5\% \& \$\_\#\textasciicircum{}\textasciitilde{}-{}-", "2", r"0.9000 $\pm$ 0.0000"],
    ]


def test_an_outdated_run_is_not_said_to_have_diverged(store, printed):
    store({"optim.lr": 0.1}, acc=0.9, note=f"{OUTDATED}: far values")
    assert "Ranked apart (1)" in printed() and "iverged" not in printed()
