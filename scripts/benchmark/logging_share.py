"""Runs `chainrule train` with clocks around its logging and its files: logging_share.py ARGUMENT..."""

import json
import sys
import time
from collections import Counter

from chainrule import cli
from chainrule.process import heavy_imports, tune_process

seconds: Counter[str] = Counter()


def clock(owner: object, name: str, account: str) -> None:
    function = getattr(owner, name)

    def timed(*args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[account] += time.perf_counter() - started

    setattr(owner, name, timed)


def main() -> None:
    tune_process()
    with heavy_imports():
        from chainrule.report import summary
        from chainrule.runs.run import Run
        from chainrule.sweep import execute
        from chainrule.sweep.sweep import Sweep
        from chainrule.training import fit, recorder, resume
        from chainrule.training.hardware import Hardware

    Hardware.may_fork = lambda *_: False  # the clocks are this process's
    clock(Sweep, "train", "training")
    for name in ("start", "measure", "record"):
        clock(recorder.Recorder, name, "logging")
    for owner, name in (
        (Run, "begin"),
        (execute, "write_hydra_files"),
        (fit, "conclude"),
        (resume.Resume, "_save"),
    ):
        clock(owner, name, "logging")
    clock(summary, "summarize", "summary")
    cli.run(sys.argv[1:])
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
