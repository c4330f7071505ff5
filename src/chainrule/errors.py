"""Errors that are shown as a line or two, with no traceback."""

import difflib
import errno
import importlib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from chainrule.phrases import printable

_OURS = [str(Path(__file__).parents[1] / package) for package in ("chainrule", "hydra_plugins")]


class UserError(Exception):
    """Input is refused. The message names the cause and the way out."""

    def __str__(self) -> str:
        return printable(super().__str__())


def did_you_mean(word: object, options: Iterable[object]) -> str:
    """A sentence that names the nearest valid option, or lists them when none is near."""
    names = [str(option) for option in options]
    if nearest := difflib.get_close_matches(str(word), names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def disk_is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def describe(error: BaseException) -> str:
    """Its kind and message, and the last line of the user's own code that it passed through."""
    libraries = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), *_OURS, "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the optional extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. In chainrule's checkout, run: pip install '.[{extra}]'"
        ) from None
