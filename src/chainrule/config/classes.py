"""Users' own classes, which a config names under `_target_`."""

import importlib
import inspect
import marshal
import sys
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from chainrule.config.schema import Config
from chainrule.errors import UserError, did_you_mean
from chainrule.process import working_directory_on_path

T = TypeVar("T")

_LIBRARIES = ("builtins", "abc", "chainrule", "lightning", "torch")  # change only with their versions
_first_seen: dict[type, bytes] = {}


def import_module(name: str) -> ModuleType:
    """Import a module that the user named, from the environment or the working directory."""
    try:
        with working_directory_on_path():
            return importlib.import_module(name)
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot import {name!r}: {error}. Install it, or run from its folder.") from None


def _code_of(kind: type) -> bytes:
    """A class's file, or for one from a notebook or a prompt, what it defines."""
    file = Path(getattr(inspect.getmodule(kind), "__file__", None) or "")
    if not file.is_file():
        members = (getattr(value, "__code__", value) for value in vars(kind).values())
        return b"".join(
            marshal.dumps(each) if inspect.iscode(each) else repr(each).encode() for each in members
        )
    if _first_seen.setdefault(kind, code := file.read_bytes()) != code:
        raise UserError(f"{file} has changed since it was imported. Reload it, or start Python again.")
    return code


def import_named_classes(config: Config) -> list[bytes]:
    """Import the layers and callbacks that a config names, and return their code."""
    layers = [str(entry.get("_target_", "")) for entry in getattr(config.model, "layers", [])]
    callbacks = [str(entry.get("_target_", "")) for entry in config.callbacks.values()]
    kinds: list[type] = []
    for name in [name for name in layers if "." in name] + callbacks:
        import_module(name.rpartition(".")[0])
        kinds += find_class(name, object).__mro__  # a base class decides the result too
    return [_code_of(kind) for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES]


def find_class(name: str, base: type[T]) -> type[T]:
    """Find a class in a module that is already imported: a name in a stored file must never run code."""
    module_name, _, class_name = name.rpartition(".")
    if module_name not in sys.modules:
        raise UserError(
            f"This run uses {name}. If you trust that code, add --import {module_name}, "
            "or in Python import it first."
        )
    members = vars(sys.modules[module_name])
    classes = {
        key: kind for key, kind in members.items() if isinstance(kind, type) and issubclass(kind, base)
    }
    if class_name not in classes:
        what = "class" if base is object else base.__name__
        raise UserError(
            f"_target_: {module_name} has no {what} {class_name!r}. {did_you_mean(class_name, classes)}"
        )
    return classes[class_name]
