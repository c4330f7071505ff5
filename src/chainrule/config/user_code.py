"""Knowing what of the user's own code a run depends on, so that an edit is never passed over.

A run's identity takes whole files, since an unneeded retraining costs only time. A checkpoint takes each
function and value that its network reaches, since a refusal to predict must have a real cause.
"""

import ast
import dis
import hashlib
import inspect
import pickle
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from chainrule.config.classes import LIBRARIES, imported_files, is_own, named_object, source_file
from chainrule.errors import UserError

# What code reads through these cannot be told from the code.
_OPAQUE_BUILTINS = {"exec", "eval", "globals", "open", "__import__"}
_OPAQUE_NAMES = {
    "import_module",
    "environ",
    "getenv",
    "load",
    "loadtxt",
    "read_text",
    "read_bytes",
    "read_csv",
}
_MUTATORS = {"append", "extend", "insert", "add_", "update", "setdefault", "pop", "clear"}
_FOR_TRAINING_OR_EXPORT = {"backward", "to_torch"}

_first_read: dict[str, tuple[object, bytes]] = {}  # each module's import, and its file at that time


def _sha(content: str | bytes) -> str:
    return hashlib.sha256(
        content.encode(errors="replace") if isinstance(content, str) else content
    ).hexdigest()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _parsed(source: bytes) -> tuple[ast.Module, set[CodeType], dict[str, str]]:
    """A file's tree, the code that it compiles to, and the literal that it gives each name."""
    tree, literals = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            with suppress(ValueError, TypeError):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                literals[ast.unparse(target)] = repr(ast.literal_eval(node.value))
    return tree, set(_nested(compile(source, "", "exec", dont_inherit=True))), literals


def _source(module: ModuleType | None) -> bytes | None:
    """Its file as it was when this import of it was first seen. A notebook or a prompt has none."""
    if module is None or not (path := source_file(module)):
        return None
    this_import = module.__spec__ or module
    if _first_read.get(module.__name__, (None,))[0] is not this_import:
        _first_read[module.__name__] = this_import, path.read_bytes()
    return _first_read[module.__name__][1]


def _text(code: CodeType, source: bytes | None) -> str:
    """A function without its comments and its place. Bytecode, which Python's versions change, comes last."""
    if source is None:
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    elif code in _parsed(source)[1]:
        kinds = ast.FunctionDef | ast.Lambda
        return "".join(
            ast.unparse(node)
            for node in ast.walk(_parsed(source)[0])
            if isinstance(node, kinds)
            and [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
        )
    constants = [[c for c in each.co_consts if not isinstance(c, CodeType)] for each in _nested(code)]
    return repr([constants, [(each.co_code, each.co_names) for each in _nested(code)]])


def _written_names(code: CodeType) -> set[tuple[bool, str]]:
    """The attributes (True) and globals that a function changes: its state, such as a log or a cache."""
    written = set()
    for each in _nested(code):
        steps = list(dis.get_instructions(each))
        for first, second, third in zip(steps, steps[1:], steps[2:] + steps[-1:], strict=False):
            mutated = second.opname in ("LOAD_METHOD", "LOAD_ATTR") and second.argval in _MUTATORS
            if first.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and (mutated or third.opname == "STORE_SUBSCR"):
                written.add((first.opname == "LOAD_ATTR", first.argval))
            elif second.opname == "STORE_GLOBAL" or (
                second.opname == "STORE_ATTR" and "FAST" not in first.opname
            ):
                written.add((second.opname == "STORE_ATTR", second.argval))
    return written


def _is_generated(key: str, member: Any, home: ModuleType) -> bool:
    """Python adds members to classes, enums and dataclasses, and other ones in each version."""
    if not key.startswith("_abc_") and not (key.startswith("_") and key.endswith("_")):
        return False
    if not isinstance(member, FunctionType) or key.startswith("__annotate"):
        return True
    in_own_text = not member.__code__.co_filename.startswith("<") or _source(home) is None
    return not (in_own_text and member.__module__ == home.__name__)


class UserCode:
    """The user's functions and values that can be reached from some named classes and functions."""

    def __init__(self, names: Iterable[str], for_predicting: bool = False) -> None:
        self._skipped = _FOR_TRAINING_OR_EXPORT if for_predicting else set()
        self._roots = [named_object(name) for name in names]
        self._packages = {name.partition(".")[0] for name in names}
        self._modules: dict[str, ModuleType] = {}
        self._seen: set[int] = set()
        self._state: set[tuple[bool, str]] = set()
        self._attributes: set[str] = set()  # the parts that are members of a class
        self._parts: dict[str, str] = {}
        self._not_in_files: set[str] = set()  # the parts that the files' text does not settle
        self._stale: list[ModuleType] = []
        self.unknown = ""  # something that it depends on and that cannot be known
        for root in self._roots:
            self._describe(root, None)

    @cached_property
    def parts(self) -> dict[str, str]:
        """A digest of each function and value, by its dotted name."""
        return {
            name: _sha(text)[:16]
            for name, text in self._parts.items()
            if (name in self._attributes, name.rpartition(".")[2]) not in self._state
        }

    def digests(self) -> list[str]:
        """First of the file of each named class and its bases, which is all that format 1 took."""
        defined = [each for root in self._roots for each in getattr(root, "__mro__", [root])]
        homes = [str(getattr(each, "__module__", "")) for each in defined]
        homes = [name for name in homes if name.partition(".")[0] not in LIBRARIES]
        first = [_sha(source) for name in homes if (source := _source(sys.modules.get(name))) is not None]
        files = imported_files(self._modules, self._packages)
        for name, path in files.items():
            if name in sys.modules and _source(sys.modules[name]) != path.read_bytes():
                self._stale.append(sys.modules[name])
        for module in self._stale:
            raise UserError(
                f"{module.__file__} has changed since it was imported. Reload it, or start Python again."
            )
        others = sorted(_sha(path.read_bytes()) for name, path in files.items() if name not in homes)
        rest = sorted(item for item in self.parts.items() if item[0] in self._not_in_files)
        return first + others + ([_sha(repr(rest))] if rest else [])

    def _own(self, name: object) -> ModuleType | None:
        module = sys.modules.get(str(name))
        if module is None or not is_own(str(name), source_file(module), self._packages):
            return None
        return self._modules.setdefault(str(name), module)

    def _note(self, owner: str, name: str, value: Any, home: ModuleType) -> None:
        source = _source(home)
        text = self._parts[f"{owner}.{name}"] = self._describe(value, home)
        is_code = callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__")
        if source is None or not (is_code or not text or _parsed(source)[2].get(name) == repr(value)):
            self._not_in_files.add(f"{owner}.{name}")

    def _describe(self, value: Any, home: ModuleType | None) -> str:
        """Text that changes with `value`. The user's functions and classes in it become parts."""
        describe = partial(self._describe, home=home)
        if isinstance(value, bool | int | float | complex | str | bytes | range | slice | None):
            return repr(value)
        if isinstance(value, Enum):
            return describe([type(value), value.value])
        if isinstance(value, ModuleType):
            self._own(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType):
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._add_class(value) if isinstance(value, type) else self._add_function(value)
            return value.__qualname__
        if id(value) in self._seen:  # it holds itself
            return ""
        self._seen.add(id(value))
        try:
            if isinstance(value, list | tuple):
                return repr([describe(each) for each in value])
            if isinstance(value, set | frozenset | dict):
                return repr(sorted(map(describe, value.items() if isinstance(value, dict) else value)))
            if isinstance(value, partial | partialmethod):
                return describe([value.func, value.args, value.keywords])
            if isinstance(value, MethodType):
                return describe([value.__func__, value.__self__])
            if type(value).__module__ in ("builtins", "functools"):  # static methods, properties, caches
                for inner in ("__wrapped__", "fget", "func"):
                    if hasattr(value, inner):
                        return describe(getattr(value, inner))
            return self._describe_object(value, home)
        finally:
            self._seen.remove(id(value))

    def _describe_object(self, value: Any, home: ModuleType | None) -> str:
        kind = type(value)
        if inspect.isbuiltin(value) or isinstance(value, np.ufunc):
            return value.__name__
        if hasattr(kind, "__array__"):
            array = np.asarray(value.detach().cpu().double() if hasattr(kind, "detach") else value)
            return f"{array.shape}{_sha(repr(array.tolist()) if array.dtype == object else array.tobytes())}"
        is_record = isinstance(value, Namespace | SimpleNamespace) or self._own(kind.__module__)
        if (is_record or hasattr(kind, "state_dict")) and hasattr(value, "__dict__"):
            return self._describe([kind, vars(value)], home)
        if _source(home) is not None or inspect.isdatadescriptor(value):  # the file says how it was made
            return ""
        try:
            return _sha(pickle.dumps(value, protocol=4))
        except Exception:  # an object may refuse in any way
            self.unknown = self.unknown or f"a {kind.__name__}"
            return ""

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if home := self._own(base.__module__):
                name = f"{base.__module__}.{base.__qualname__}"
                self._note(name, "bases", base.__bases__, home)
                if _source(home) is not None:
                    self._not_in_files.discard(f"{name}.bases")
                for key, member in vars(base).items():
                    if key not in self._skipped and not _is_generated(key, member, home):
                        self._note(name, key, member, home)
                        self._attributes.add(f"{name}.{key}")

    def _add_function(self, function: FunctionType) -> None:
        code, variables = function.__code__, function.__globals__
        enclosed = {}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                enclosed[key] = cell.cell_contents
        if not (
            home := self._own(variables.get("__name__"))
        ):  # a library's decorator may hold their function
            self._describe([each for each in enclosed.values() if isinstance(each, FunctionType)], None)
            return
        source, name = _source(home), f"{home.__name__}.{function.__qualname__}()"
        if source is not None and code.co_filename.startswith("<"):  # generated, as by a dataclass
            return
        self._parts[name] = self._parts.get(name, "") + _text(code, source)  # lambdas share a name
        if source is None or code not in _parsed(source)[1]:
            self._not_in_files.add(name)
            if source is not None and type(home.__loader__) is SourceFileLoader:
                self._stale.append(home)
        self._state |= _written_names(code)
        for key, value in enclosed.items():
            self._note(name, key, value, home)
        defaults = self._describe([function.__defaults__, function.__kwdefaults__], home)
        self._parts[name] += defaults

        steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        mentioned = {key for each in _nested(code) for key in each.co_names}
        if opaque := (used - variables.keys()) & _OPAQUE_BUILTINS | mentioned & _OPAQUE_NAMES:
            self.unknown = self.unknown or f"what {name} gets through {min(opaque)}"
        inside = {step.argval: None for step in steps if step.opname == "IMPORT_NAME"}
        for imported, path in imported_files(inside, self._packages).items():
            self._parts[imported] = _sha(path.read_bytes())
            self._not_in_files.add(imported)
        reached = [(home, key) for key in sorted(used & variables.keys())]
        for module, key in reached:  # it grows by what `helpers.scale` names in an own module
            self._note(module.__name__, key, value := vars(module).get(key, variables.get(key)), module)
            if isinstance(value, ModuleType) and self._own(value.__name__):
                members = [(value, member) for member in sorted(mentioned & vars(value).keys())]
                reached += [member for member in members if member not in reached]
