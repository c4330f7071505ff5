"""Errors that are shown as a line or two, with no traceback."""

import difflib
import errno
import importlib
from collections.abc import Iterable
from types import ModuleType

from chainrule.phrases import printable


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


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the optional extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. In chainrule's checkout, run: pip install '.[{extra}]'"
        ) from None
