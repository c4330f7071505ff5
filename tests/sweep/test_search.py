import functools
import sys

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from scipy import stats

from chainrule import UserError, cli
from chainrule.runs.run import read_records
from chainrule.sweep.search import Space

pytest.importorskip("optuna")

QUICK = ("trainer.max_epochs=2", "data.train_size=200", "logging.tensorboard=false", "logging.figures=false")
RATE = "optim.lr=tag(log,interval(1e-6,1))"


@pytest.fixture
def search(train):
    return functools.partial(train, "search=optuna", "search.batch=12", *QUICK)


def test_a_search_needs_no_flag_and_says_little(sweep, capfd):
    keys = ["search=optuna", "search.trials=24", "search.batch=2", "model.dropout=0,0.1,0.2", *QUICK]
    assert cli.run(["train", f"output_dir='{sweep.parent}'", *keys]) == 0
    output = capfd.readouterr()
    counts = [
        output.out.count(text) for text in ("Training", "of 24 trials", "ranked by", "already finished")
    ]
    assert counts == [1, 4, 1, 0] and not output.err


def test_each_kind_of_sweep_is_searched_within_its_bounds(search):
    results = search(
        *("search.trials=12", RATE, "model.dropout=interval(0,1)", "optim.momentum=range(0.9,0,-0.2)"),
        *("trainer.patience=int(interval(1,4))", "optim.max_norm=tag(log,range(2,100,2))"),
        *("model.hidden=[8],[8,4]", "optim.l2=choice(0,1e-4)"),
    )
    assert len(results) == 12
    assert results["optim.lr"].between(1e-6, 1).all() and results["optim.lr"].median() < 0.05
    assert results["model.dropout"].between(0, 1, inclusive="left").all()
    assert set(results["optim.momentum"]) <= {0.9, 0.7, 0.5, 0.3, 0.1}
    assert set(results["trainer.patience"]) == {1, 2, 3}
    assert set(results["optim.max_norm"]) <= set(range(2, 100, 2))
    assert set(map(tuple, results["model.hidden"])) == {(8,), (8, 4)}
    assert set(results["optim.l2"]) == {0, 1e-4}


def test_later_trials_move_away_from_divergence_and_towards_the_best(search):
    results = search("search.trials=48", "optim.lr=tag(log,interval(1e-6,1e12))", "loss=quadratic")
    first, last = results[:12], results[-12:]
    assert (first["status"] == "diverged").sum() > (last["status"] == "diverged").sum()
    assert last["val/acc"].fillna(0).mean() > first["val/acc"].fillna(0).mean()


def test_the_same_command_resumes_and_more_trials_go_on(search, sweep, capsys):
    search(RATE, "search.trials=17")
    started = {record.identity: record.started for record in read_records(sweep)[0]}
    capsys.readouterr()

    resumed = search(RATE, "search.trials=30")
    assert capsys.readouterr().out.count("Skipping 17 runs") == 1
    assert started.items() <= {record.identity: record.started for record in read_records(sweep)[0]}.items()
    assert list(resumed["optim.lr"]) == list(search(RATE, "search.trials=30", "name=whole")["optim.lr"])


def test_seeds_repeat_each_trial(search):
    results = search(RATE, "search.trials=4", "seed=range(3)")
    assert list(results.groupby("optim.lr")["seed"].agg(list)) == [[0, 1, 2]] * 4


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.dropout=interval(0,1.001)", "model.dropout=1.00.* is refused"),
        ("model.activation=relu,tanh,rleu", "Did you mean relu"),
        ("augment.shift=range(9)", "out of view"),
        ("data.batch_size=interval(8,64)", "expected a valid integer"),
        ("optim.lr=tag(log,interval(0,1))", "no logarithm"),
        ("optim.lr=tag(lg,interval(0.1,1))", "has the tag lg"),
        ("optim.lr=tag(log,choice(0.1,1))", "puts a choice on a log scale"),
        ("optim.lr=interval(1,0.1)", "the lower one first"),
        ("optim.lr=range(3,1)", "has no values"),
        ("optim.lr=0.1", "nothing to search"),
        ("seed=interval(0,9)", "repeats each trial"),
        ("search.trials=0", "search.trials=0 is refused"),
    ],
)
def test_a_bad_space_is_refused_before_training(search, sweep, key, message):
    with pytest.raises(UserError, match=message):
        search(RATE, "search.batch=1", key)
    assert not sweep.exists()


def test_random_draws_need_no_optuna_share_a_stack_and_go_on(train, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    keys = ("search=random", RATE, "model.dropout=interval(0,0.5)", "seed=0,1", *QUICK)
    first = train(*keys, "search.trials=5")
    assert "Training 10 runs as 1 stack" in capsys.readouterr().out
    more = train(*keys, "search.trials=7")
    assert "Training 4 runs" in capsys.readouterr().out and list(more.run[:10]) == list(first.run)
    assert set(train(*keys, "search.trials=2", "search.seed=1").run).isdisjoint(more.run)


@pytest.mark.parametrize(
    ("sweep", "law"),
    [
        ("interval(-1,3)", stats.uniform(-1, 4)),
        ("tag(log,interval(1e-4,1))", stats.loguniform(1e-4, 1)),
        ("int(interval(2,6))", stats.randint(2, 6)),
        ("range(2,6)", stats.randint(2, 6)),
        ("choice(5,2,4,3)", stats.randint(2, 6)),
    ],
)
def test_random_draws_follow_their_law(sweep, law):
    space = Space(OverridesParser.create().parse_overrides([f"x={sweep}"]))
    draws = np.array([float(job[0][2:]) for job in space.draws(4000, seed=0)])
    points = law.ppf(np.linspace(0.01, 1, 20))
    assert (draws[:, None] <= points).mean(0) == pytest.approx(law.cdf(points), abs=0.03)
    assert draws.min() >= law.support()[0] and draws.max() <= law.support()[1]


def test_a_search_goes_by_the_objective(search, capsys):
    results = search(RATE, "search.trials=4", "objective=val/loss")
    assert f"4 of 4 trials: best val/loss {results['val/loss'].min():.4g}" in capsys.readouterr().out


def test_a_missing_extra_is_named(search, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UserError, match=r"pip install '.*\[optuna\]'"):
        search(RATE)
