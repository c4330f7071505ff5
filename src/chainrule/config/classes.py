"""Finding and importing the user's own classes and functions, which a config names."""

import ast
import importlib
import itertools
import marshal
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from chainrule.config.schema import Config
from chainrule.errors import UserError, did_you_mean
from chainrule.process import working_directory_on_path

T = TypeVar("T")

# These change only with their versions.
LIBRARIES = {"builtins", "abc", "chainrule", "hydra_plugins", "lightning", "torch", "torchmetrics"}

_unlisted: dict[str, Any] = {}  # what `name_of` was given, and no module holds under its name


def _targets(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict) and "_target_" in tree:
        yield str(tree["_target_"])
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, dict | list):
            yield from _targets(branch)


def named_code(values: dict[str, Any], sections: Iterable[str] | None = None) -> tuple[str, ...]:
    """The dotted names under any `_target_` of a config's plain values, and a dotted `loss`."""
    chosen = {key: values[key] for key in sections or values if key in values and key != "vars"}
    return tuple(name for name in [*_targets(chosen), str(chosen.get("loss"))] if "." in name)


def import_named_classes(config: Config) -> None:
    import_named(named_code(config.model_dump()))


def import_named(names: Iterable[str]) -> None:
    for name in names:
        if name not in _unlisted:
            import_module(name.rpartition(".")[0])


def import_module(name: str) -> ModuleType:
    """Import a module that the user named, from the environment or the working directory."""
    try:
        with working_directory_on_path():
            if name not in sys.modules:
                importlib.invalidate_caches()
                for path in imported_files([name], [name.partition(".")[0]]).values():
                    _drop_stale_bytecode(path)
            return importlib.import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot import {name!r}: {error}. Install it, or run from its folder.") from None
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None


def _drop_stale_bytecode(path: Path) -> None:
    """Python trusts a .pyc while its source keeps its size and its second."""
    with suppress(OSError, EOFError, SyntaxError):
        cached = Path(cache_from_source(str(path)))
        stored = marshal.loads(cached.read_bytes()[16:])  # past its header
        if stored != compile(path.read_bytes(), "", "exec", dont_inherit=True):
            cached.unlink()


def _members(name: str) -> tuple[dict[str, Any], str, str]:
    """Of a module that is already imported: a name in a stored file must never run code."""
    module, _, member = name.rpartition(".")
    if name in _unlisted:
        return {member: _unlisted[name]}, module, member
    if module not in sys.modules:
        raise UserError(
            f"This run uses {name}. If you trust that code, add --import {module}, "
            "or in Python import it first."
        )
    return vars(sys.modules[module]), module, member


def named_object(name: str) -> Any:
    """A class or a function, or None: whoever uses it explains a wrong name."""
    members, _, member = _members(name)
    return members.get(member)


def find_class(name: str, base: type[T]) -> type[T]:
    members, module, member = _members(name)
    if not (isinstance(found := members.get(member), type) and issubclass(found, base)):
        classes = [key for key, kind in members.items() if isinstance(kind, type) and issubclass(kind, base)]
        what = base.__name__ if isinstance(found, type) or (found is None and base is not object) else "class"
        raise UserError(f"_target_: {module} has no {what} {member!r}. {did_you_mean(member, classes)}")
    return found


def find_function(name: str) -> Callable[..., Any]:
    members, module, member = _members(name)
    if not callable(found := members.get(member)):
        functions = [key for key, value in members.items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{module} has no function {member!r}. {did_you_mean(member, functions)}")
    if isinstance(found, type):
        raise UserError(f"{name} is a class. Name a function, which may call an instance of it.")
    return found


def name_of(code: Callable[..., Any]) -> str:
    """A name by which this process finds a class or function again, even one made inside a function."""
    module, member = getattr(code, "__module__", None) or "__main__", getattr(code, "__name__", "function")
    if getattr(sys.modules.get(module), member, None) is code:
        return f"{module}.{member}"
    names = (f"{module}.{member.strip('<>')}_{number}" for number in itertools.count(1))
    return next(name for name in names if _unlisted.setdefault(name, code) is code)


def source_file(module: ModuleType) -> Path | None:
    path = vars(module).get("__file__")
    return Path(path) if isinstance(path, str) and path.endswith(".py") and Path(path).is_file() else None


@cache
def _installed() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def is_own(name: str, path: Path | None, named: Collection[str] = ()) -> bool:
    """Whether a module is the user's: it is not installed, or is in a package that the config has `named`."""
    package = name.partition(".")[0]
    if package in LIBRARIES or (package in sys.stdlib_module_names and (not path or package in named)):
        return False
    if package in named or name == "__main__":
        return True
    return path is not None and not str(path).startswith(_installed()) and "site-packages" not in path.parts


def own_modules() -> list[str]:
    """Those of the user's that have been imported."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    outside = {name: file for name, file in files.items() if file and not str(file).startswith(_installed())}
    return [name for name, file in outside.items() if "__" not in name and is_own(name, Path(file))]


def _spec(name: str) -> ModuleSpec | None:
    """Where a module lies, without importing it or its parents."""
    if name in sys.modules:
        return vars(sys.modules[name]).get("__spec__")
    if parent := name.rpartition(".")[0]:
        folders = getattr(_spec(parent), "submodule_search_locations", None)
        return PathFinder.find_spec(name.rpartition(".")[2], list(folders)) if folders else None
    return find_spec(name) if name else None


@cache
def _imports(source: bytes, package: str) -> list[str]:
    """All that a file may import, in its functions too. `from a import b` may name the module `a.b`."""
    names = []
    with suppress(SyntaxError, ImportError):  # importing it will say so
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def imported_files(modules: Iterable[str], named: Collection[str]) -> dict[str, Path]:
    """The files of those of these modules that are the user's, and of all such that they import in turn."""
    files, waiting, seen = {}, list(modules), {""}
    while waiting:
        if (name := waiting.pop()) in seen or name.partition(".")[0] in LIBRARIES:
            continue
        seen.add(name)
        waiting.append(parent := name.rpartition(".")[0])
        origin = (
            source_file(sys.modules[name]) if sys.modules.get(name) else getattr(_spec(name), "origin", None)
        )
        if origin and (path := Path(origin)).suffix == ".py" and is_own(name, path, named):
            files[name] = path
            waiting += _imports(path.read_bytes(), name if path.stem == "__init__" else parent)
    return files
