import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import chainrule

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or each collection between two stacks would walk all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps downloads, links and compiled code out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def sweep(tmp_path):
    """The folder that `train` trains into."""
    return tmp_path / "outputs" / "sweep"


@pytest.fixture
def train(sweep):
    """`chainrule.train`, in this process."""
    return functools.partial(chainrule.train, f"output_dir='{sweep.parent}'", f"name={sweep.name}")


@pytest.fixture
def stopped_runs_leave(monkeypatch):
    """However little that saves, as on the tests' small networks."""
    monkeypatch.setattr("chainrule.training.module.RESEAT_SECONDS", 0)


@pytest.fixture
def command(tmp_path):
    """The real command, run in an empty folder."""

    def run(*args, **options):
        line = [sys.executable, "-m", "chainrule", *map(str, args)]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300, **options)

    return run


@pytest.fixture(scope="session")
def configs():
    """The configs of a grid."""
    return functools.cache(chainrule.compose)


@pytest.fixture(scope="session")
def compose(configs):
    """The config of one run."""
    return lambda *overrides: configs(*overrides)[0]


@pytest.fixture(scope="session")
def shared_data():
    """A real data set that is no part of the repository."""

    def find(name):
        places = [
            Path(os.environ.get("CHAINRULE_TEST_DATA", "data")) / name,
            Path("/usr/share/datasets") / name,
        ]
        for place in places:
            if place.exists():
                return place.resolve()
        pytest.skip(f"{name} is not in the folder that CHAINRULE_TEST_DATA names")

    return find


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def digits(compose):
    from chainrule.data import load_dataset

    return load_dataset(compose().data)
