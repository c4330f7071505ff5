"""Defaults live in the schema, and reach Hydra and `configure` alike."""

import pytest

from chainrule.config.defaults import CONF, configure
from chainrule.config.keys import flatten
from chainrule.config.schema import INCIDENTAL, PER_RUN, REPEATS
from chainrule.sweep import app

OPTIONS = [(path.parent.name, path.stem) for g in ("data", "model", "optim") for path in (CONF / g).glob("*")]


@pytest.mark.parametrize(("group", "option"), sorted(OPTIONS))
def test_hydra_shows_every_key_and_configure_agrees(group, option):
    values = {group: option} | ({"model.net._target_": "nets.Mine"} if option == "module" else {})
    (job,) = app.compose(*(f"{key}={value}" for key, value in values.items()))
    assert flatten(job.composed, ["hydra"]).keys() == flatten(job.config.model_dump()).keys()
    assert configure(values) == job.config


def test_a_named_option_wins_over_the_one_that_the_data_brings(compose):
    values = {"data": "table", "optim": "sgd", "optim.lr": 0.3, "model": "cnn"}
    assert configure(values) == compose(*(f"{key}={value}" for key, value in values.items()))


def test_roles_come_from_the_fields():
    assert {"seed", "data.fold", "data.split_seed"} == REPEATS
    assert {"seed", "optim.lr", "model.dropout"} <= PER_RUN
    assert {"name", "logging", "data.path", "trainer.compile"} <= INCIDENTAL
