"""Running Hydra over conf/, with its errors cut down to a line or two."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from chainrule.config.check import unknown_key
from chainrule.config.defaults import CONF
from chainrule.config.schema import VERBATIM
from chainrule.errors import UserError, did_you_mean
from chainrule.sweep.composer import current_job
from chainrule.sweep.job import Job


class Task:
    """Hydra's task function. Hydra calls it with one config; our launcher hands `run` all jobs at once."""

    def __init__(
        self, run: Callable[[list[Job]], Sequence[Any]], foresee: Callable[[list[Job]], None] | None = None
    ) -> None:
        self.run = run
        self.foresee = foresee  # is shown beforehand the kinds of job that will come in several batches
        self.error: Exception | None = None

    def __call__(self, config: DictConfig) -> Any:
        """An error is held for later: Hydra would print a line of its own, and go on with the next job."""
        try:
            return None if self.error else self.run([current_job(config)])[0]
        except Exception as error:
            self.error = error
            return None


def _refusal(error: Exception) -> UserError:
    text = str(error).strip() or str(error.__cause__)
    if found := re.search(r"Could not override '([^']+)'", text):
        return unknown_key(found[1])
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group == "data" and Path(option).suffix:
            return UserError(
                f"For a file of your own, write: data=table data.path={option} data.target=COLUMN"
            )
        return UserError(f"There is no {group}={option}. {did_you_mean(option, error.options)}")
    if isinstance(error, OverrideParseException):
        return UserError(
            f"Cannot read {error.override}: {text.splitlines()[0]}.\n"
            "Write KEY=VALUE, and a list as [a,b] with no spaces. Quote text twice: \"key='a=b'\""
        )
    if found := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", text):
        return UserError(f"{found[1]} is a sweep. Add -m to train it, or write a list as [a,b].")
    if found := re.match(r"Multiple values for (\S+)\.", text):
        return UserError(f"{found[1]} is a group that is already there. Write {found[1]}=... without the +.")
    return UserError(" ".join(line.strip() for line in text.splitlines()[:4] if "object_type" not in line))


@contextmanager
def _hydra(args: argparse.Namespace) -> Iterator[Hydra]:
    version.setbase("1.3")
    path = create_config_search_path(
        str(Path(args.config_path).absolute()) if args.config_path else f"chainrule://{CONF}"
    )
    if args.config_dir:
        if not Path(args.config_dir).is_dir():
            raise UserError(f"--config-dir {args.config_dir} is not a folder.")
        # Ahead of ours: Hydra would let a built-in of the same name win silently.
        path.prepend(
            "command-line", f"file://{Path(args.config_dir).absolute()}", SearchPathQuery(provider="main")
        )
    outer = GlobalHydra.instance().hydra  # of a program that calls chainrule.train
    GlobalHydra.instance().clear()
    try:
        yield Hydra.create_main_hydra2("train", path)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _refusal(error) from None
    finally:
        GlobalHydra.instance().hydra = outer


def _with_text_quoted(overrides: list[str]) -> list[str]:
    """Hydra's grammar refuses many paths, a run's own folder too. They are taken as they stand."""
    parser, lines = OverridesParser.create(), []
    for line in overrides:
        key, _, value = line.partition("=")
        if key in VERBATIM and not value.startswith(("[", "'", '"')):
            try:
                parser.parse_overrides([line])
            except HydraException:
                line = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
        lines.append(line)
    return lines


def _deferring_to_jobs(overrides: list[str], hydra: Hydra) -> list[str]:
    """Hydra first composes without the sweeps, where `model=cnn,lenet5 model.pool=1` would meet the default
    model, which has no pool. So keys inside a swept group become sweeps of one value."""
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
    swept = tuple(f"{override.key_or_group}." for override in parsed if override.is_sweep_override())
    return [
        f"{o.get_key_element()}=choice({o.get_value_element_as_str()})"
        if o.key_or_group.startswith(swept) and not o.is_sweep_override() and o.value() is not None
        else line
        for o, line in zip(parsed, overrides, strict=True)
    ]


def _bad_flag(message: str) -> NoReturn:
    raise UserError(
        f"{message}. Settings are written KEY=VALUE, as optim.lr=0.1: see chainrule train --help."
    )


def run_hydra(argv: Sequence[str], task: Task) -> None:
    if wrong := [argument for argument in argv if not isinstance(argument, str)]:
        raise UserError(
            f'Give each override as its own string, as in train("seed=0,1", "optim.lr=0.1"): {wrong[0]!r}'
        )
    parser = get_args_parser()
    parser.error = _bad_flag  # type: ignore[method-assign]
    args = parser.parse_intermixed_args(argv)
    name = args.config_name or "config"
    with _hydra(args) as hydra:
        overrides = _with_text_quoted(args.overrides)
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, overrides)
        elif args.multirun or hydra.get_mode(name, overrides) == RunMode.MULTIRUN:
            overrides = [*_deferring_to_jobs(overrides, hydra), "hydra.mode=MULTIRUN"]
            hydra.multirun(name, task, overrides, with_log_configuration=False)
        else:
            hydra.run(name, task, overrides, with_log_configuration=False)
        if task.error:
            raise task.error


def compose(*overrides: str) -> list[Job]:
    """The jobs of a grid, composed and checked."""
    jobs: list[Job] = []

    def collect(batch: list[Job]) -> list[None]:
        jobs.extend(batch)
        return [None] * len(batch)

    run_hydra(["-m", *overrides, "search=grid"], Task(collect))
    return jobs
