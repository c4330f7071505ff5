"""Ending a command with its lesson: a table that is printed and stored, and one picture."""

import sys
from importlib import import_module
from pathlib import Path

from pandas import DataFrame

from chainrule.config.schema import Logging
from chainrule.presets.lesson import Evidence, Lesson
from chainrule.presets.panels import sheet
from chainrule.report.figures import save_figures
from chainrule.report.layout import SUMMARY
from chainrule.report.ranking import finished
from chainrule.report.summary import DatasetOf
from chainrule.runs.files import write_whole
from chainrule.runs.run import Run

TABLE = "lesson.csv"


def close_with_lesson(sweep: Path, requested: list[Run], logging: Logging, dataset_of: DatasetOf) -> None:
    if not (runs := finished(requested)):
        return
    try:
        lesson = import_module(f"chainrule.presets.{logging.lesson}").teach(Evidence(runs, dataset_of))
        _present(lesson, sweep / SUMMARY, logging)
    except Exception as error:  # overrides can take a preset anywhere, and its runs are safe by now
        reason = str(error).rstrip(".") or type(error).__name__
        print(
            f"No {logging.lesson} lesson for these runs: {reason}. logging.lesson=null skips it.",
            file=sys.stderr,
        )


def _present(lesson: Lesson, folder: Path, logging: Logging) -> None:
    table = DataFrame(lesson.table)
    folder.mkdir(exist_ok=True)
    write_whole(folder / TABLE, table.to_csv(index=False).encode())
    text = table.to_string(index=False, na_rep="-", float_format="{:.6g}".format)
    print(f"\n{lesson.caption}\n\n{text}\n\nTable:  {folder / TABLE}")
    if logging.figures:
        name = str(logging.lesson)
        save_figures(folder, "lesson", {name: sheet(lesson.panels, lesson.across)}, logging.tensorboard)
        print(f"Figure: {folder / f'lesson-{name}.png'}")
