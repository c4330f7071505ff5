"""One progress display for many stacks: a bar in a terminal, plain lines elsewhere."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from chainrule.phrases import counted
from chainrule.process import printable_output

LINE_SECONDS = 15


class Progress(NamedTuple):
    """How far one stack has come."""

    share: float
    epoch: int = 0
    metric: str = ""
    best: float = 0.0  # of any of its runs' kept weights
    maximize: bool = True


@contextmanager
def progress(
    runs: int, lines: bool = True, noun: str = "run"
) -> Iterator[Callable[[Hashable, int, Progress], None]]:
    """Yields a function that takes a stack's name, its number of runs and its progress."""
    done: dict[Hashable, float] = {}  # a run that is half trained counts as a half
    best: dict[str, dict[Hashable, float]] = defaultdict(dict)  # by metric, then by stack
    started = printed = time.monotonic()
    bar = None
    if sys.stdout.isatty():
        from rich import progress as rich
        from rich.console import Console

        console = Console(file=getattr(sys.stdout, "unfiltered", sys.stdout))
        clocks = rich.TimeElapsedColumn(), "spent,", rich.TimeRemainingColumn(), "left"
        share = rich.BarColumn(20), "{task.percentage:3.0f}%"
        status = rich.TextColumn("{task.description}", markup=False)
        bar = rich.Progress(
            counted(runs, noun),
            *share,
            *clocks,
            status,
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        task = bar.add_task("", total=runs)

    def report(stack: Hashable, size: int, now: Progress) -> None:
        nonlocal printed
        done[stack], status = now.share * size, ""
        if now.metric:
            best[now.metric][stack] = now.best
            leader = (max if now.maximize else min)(best[now.metric].values())
            status = f"epoch {now.epoch}, best {now.metric} {leader:.4g}"
        if bar:
            bar.update(task, completed=sum(done.values()), description=status or None)
        elif lines and time.monotonic() - printed >= LINE_SECONDS:
            printed = time.monotonic()
            line = f"{sum(done.values()) / runs:4.0%} after {printed - started:.0f} s"
            print(f"{line}: {status}" if status else line, flush=True)

    with bar or nullcontext(), printable_output():  # what is printed meanwhile passes through the bar
        yield report
