"""An edit to anything that a run depends on makes a new run, and no old weights meet new code."""

import os
import py_compile
import sys
import threading
from types import ModuleType

import numpy as np
import pytest

import chainrule
from chainrule import UserError
from chainrule.config.classes import find_class, find_function, import_module, name_of
from chainrule.runs.identity import identify, require_same_code
from chainrule.sweep.app import compose

KEYS = ("model=custom", "model.layers=[{_target_:Flatten},{_target_:own_layer.Gain}]")
LAYER = """
from chainrule.nn import Layer
{top}
class Gain(Layer):
    def forward(self, x, mode):
        {first}
        return x * {gain}, None
    def backward(self, dy, saved, need_dx=True):
        return dy, {{}}
"""


def layer(gain="1", top="", first="pass"):
    return LAYER.format(gain=gain, top=top, first=first)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules into the working directory, as if between two commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(**files):
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)

    yield write
    write()


@pytest.fixture
def notebook(monkeypatch):
    def run(text):
        monkeypatch.setitem(sys.modules, "own_layer", ModuleType("own_layer"))
        exec(text, vars(sys.modules["own_layer"]))
        return vars(sys.modules["own_layer"])

    return run


@pytest.fixture(scope="module")
def identity():
    (run,) = compose(*KEYS)
    return lambda: (identify([run], {}), run.identity)[1]


@pytest.mark.parametrize(
    "code",
    [
        layer("own_helper.K", "import own_helper"),
        layer("K", "from own_helper import *"),
        layer("K", first="from own_helper import K"),
        layer("gain()", "from own_package.inner import gain"),
        layer("helper.K", "import importlib\nhelper = importlib.import_module('own_' + 'helper')"),
    ],
    ids=["import", "star", "in a function", "through a package", "by a computed name"],
)
def test_an_imported_module_counts(project, identity, code):
    inner = "from .deeper import K\ndef gain(): return K"
    project(own_layer=code, own_package__inner=inner, own_package__deeper="from own_helper import K")
    found = []
    for gain, unrelated in ("11", "12", "22"):
        project(own_helper=f"K = {gain}", own_unrelated=f"K = {unrelated}")
        found.append(identity())
    assert found[0] == found[1] != found[2]


def test_a_lone_file_keeps_the_identity_that_the_first_release_gave_it(project, identity):
    project(own_layer=layer("K", "import torch\nK = 0.5"))
    assert identity() == "95d773e74c68037e659fbfe8b77673aa6da1887dd9e1b80e7368768805581b13"


def test_a_value_that_is_set_after_the_import_counts_and_cannot_reach_a_worker(
    project, identity, monkeypatch
):
    project(own_layer=layer("K", "K = 1.0"))
    before = identity()
    sys.modules["own_layer"].K = 2.0
    assert identity() != before

    identify(runs := compose(*KEYS), {})
    project()
    monkeypatch.setattr("chainrule.runs.identity._checked_code", set())
    with pytest.raises(UserError, match="not as it was when the sweep began"):
        require_same_code(runs[0])


def test_bytecode_that_python_would_trust_is_not_run(project, tmp_path):
    project(own_layer="from own_helper import K", own_helper="K = 1.000")
    helper = tmp_path / "own_helper.py"
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    times = helper.stat()
    project(own_helper="K = 0.001")
    os.utime(helper, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert import_module("own_layer").K == 0.001


def test_a_file_that_was_edited_after_the_user_imported_it_is_refused(project, identity, tmp_path):
    project(own_layer=layer("1"))
    __import__("own_layer")
    (tmp_path / "own_layer.py").write_text(layer("2"))
    with pytest.raises(UserError, match="has changed since it was imported"):
        identity()


@pytest.mark.parametrize(
    ("gain", "top"),
    [
        ("K", "K = #"),
        ("gain()", "K = #\ndef gain(): return K"),
        ("gain()", "def gain(k=#): return k"),
        ("gain()", "gain = (lambda k: lambda: k)(#)"),
        ("gain()", "import functools\n@functools.cache\ndef gain(): return #"),
        ("gain()", "import torch\n@torch.no_grad()\ndef gain(): return #"),
        ("K['a'][0]", "K = {'a': [#]}"),
        ("K[-1]", "import torch\nK = torch.ones(5000)\nK[2500] = #"),
        ("args.k", "import argparse\nargs = argparse.Namespace(k=#)"),
        ("Kind.A.value", "import enum\nclass Kind(enum.Enum): A = #"),
        (
            "Cfg().k",
            "from dataclasses import *\n@dataclass\nclass Cfg: k: int = field(default_factory=lambda: #)",
        ),
        ("Settings.k", "class Settings: k = #"),
        ("act(x)", "import torch\nact = [0, torch.tanh, torch.cos][#]"),
    ],
)
def test_what_a_notebook_s_layer_reads_counts(notebook, identity, gain, top):
    found = []
    for value, unrelated in ("11", "12", "22"):
        notebook(layer(gain, f"{top.replace('#', value)}\nother = {unrelated}"))
        found.append(identity())
    assert found[0] == found[1] != found[2]


def test_a_log_that_the_code_keeps_does_not_count(notebook, identity):
    variables = notebook(layer(top="calls, cache = [], {}", first="calls.append(1); cache[mode] = x"))
    before = identity()
    variables["Gain"].forward(None, 1, "train")
    assert identity() == before


def test_what_cannot_be_known_is_trained_again(notebook, identity, caplog):
    notebook(layer("float(open('gain.txt').read())"))
    assert identity() != identity() and "through open" in caplog.text
    notebook(layer("lock.locked()"))["lock"] = threading.Lock()
    assert identity() != identity()


def test_a_checkpoint_refuses_another_forward_pass_and_no_other_edit(project, train, sweep):
    code = layer("own_helper.gain()", "import own_helper")
    project(own_layer=code, own_helper="def gain(): return 1")
    train(*KEYS, "trainer.max_epochs=1", "logging.figures=false")
    rows = np.eye(64)
    wanted = chainrule.load(sweep).predict_proba(rows)

    def load(**files):
        project(**files)
        import_module("own_layer")
        return chainrule.load(sweep)

    harmless = f"# A comment.\n{code}    def to_torch(self, run): ...\nclass Other(Layer): ...\n"
    assert (load(own_layer=harmless).predict_proba(rows) == wanted).all()
    with pytest.raises(UserError, match=r"has changed since this run was trained: own_helper\.gain"):
        load(own_helper="def gain(): return 2")
    with pytest.raises(UserError, match=r"own_layer\.Gain\.forward"):
        load(own_helper="def gain(): return 1", own_layer=code.replace("x *", "x +"))


def test_a_class_or_function_from_anywhere_has_a_name():
    class Local: ...

    first, second = (lambda: 1), (lambda: 2)
    assert find_class(name_of(Local), object) is Local
    assert [find_function(name_of(each)) for each in (first, second, first)] == [first, second, first]
    assert name_of(np.testing.assert_allclose).endswith(".assert_allclose")


def test_a_sweep_serves_the_runs_of_todays_network(project, train, sweep, capsys):
    folders = {}
    for gain in ("1", "0"):  # the edit is for the worse
        project(own_layer=layer(gain))
        folders[gain] = sweep / train(*KEYS, "trainer.max_epochs=1", "logging.figures=false").run[0]
    assert "Trained before your code last changed: #1." in capsys.readouterr().out
    for gain in ("0", "1"):
        project(own_layer=layer(gain))
        import_module("own_layer")
        with pytest.warns(UserWarning, match="Passed over 1 run from before your network's code changed"):
            assert chainrule.load(sweep).runs == [folders[gain]]
    project(own_layer=layer("2"))
    import_module("own_layer")
    with pytest.raises(UserError, match="Your code has changed"):
        chainrule.load(sweep)
