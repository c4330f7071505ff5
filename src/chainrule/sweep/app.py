"""Running Hydra over conf/, with its errors cut down to a line or two."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, cast

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from chainrule.config.check import unknown_key
from chainrule.config.cluster import Optuna
from chainrule.config.defaults import CONF
from chainrule.config.schema import VERBATIM
from chainrule.data import store_in_memory
from chainrule.errors import UserError, did_you_mean
from chainrule.runs.run import Run
from chainrule.sweep.composer import Composer, current_run, full_config
from chainrule.sweep.search import Space, grid, optuna_search


class Task:
    """Hydra's task function. Hydra calls it with one config, and our launcher with all of a batch's jobs."""

    def __init__(
        self, train: Callable[[list[Run]], list[Run]], check_ahead: Callable[[list[Run]], object] = list
    ) -> None:
        self.train = train
        self.check_ahead = check_ahead  # is shown the kinds of run that will come in several batches
        self.error: Exception | None = None

    def __call__(self, config: DictConfig) -> Run | None:
        """An error is held for later: Hydra would print a line of its own, and go on with the next job."""
        try:
            return None if self.error else self.train([current_run(config)])[0]
        except Exception as error:
            self.error = error
            return None

    def setup(self, context: HydraContext, config: DictConfig) -> None:
        self.config, self.callbacks = config, context.callbacks
        self.composer = Composer(context.config_loader, config)

    def _compose(self, jobs: Sequence[Sequence[str]], first: int = 0) -> list[Run]:
        return [self.composer.compose(overrides, number) for number, overrides in enumerate(jobs, first)]

    def sweep(self, lines: list[str], launcher: Launcher) -> list[Run]:
        def launch(jobs: list[list[str]], first: int) -> list[Run]:
            returns = launcher.launch(jobs, first)
            if self.error:
                raise self.error
            return [returned.return_value for returned in returns]

        overrides = [self.composer.parse(line) for line in lines]
        if self.config.search.name == "optuna":
            space = Space(overrides)
            self.check_ahead(corners := self._compose(space.corners()))
            return optuna_search(space, cast(Optuna, corners[0].config.search), launch)
        jobs = grid(overrides)
        if type(launcher).__name__ == "BasicLauncher":  # it would check each job only as it starts
            self.check_ahead(self._compose(jobs))
        return launch(jobs, 0)

    def launch(self, jobs: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        runs = self._compose(jobs, first)
        # A DictConfig takes milliseconds to build, and only Hydra's callbacks read one.
        configs = [full_config(run.composed) for run in runs] if self.callbacks.callbacks else []
        for config in configs:
            self.callbacks.on_job_start(config=config, task_function=self)
        returns = [
            JobReturn(overrides, task_name="train", status=JobStatus.COMPLETED, _return_value=run)
            for overrides, run in zip(jobs, self.train(runs), strict=True)
        ]
        for config, returned in zip(configs, returns, strict=False):
            returned.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            returned.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
            self.callbacks.on_job_end(config=config, job_return=returned)
        return returns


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
def _own_singletons() -> Iterator[None]:
    """A program that calls `chainrule.train` may be a Hydra app itself."""
    kinds: tuple[type, ...] = (GlobalHydra, HydraConfig, JobRuntime, version.VersionBase)
    theirs = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    resolvers, BaseContainer._resolvers = BaseContainer._resolvers, dict(BaseContainer._resolvers)
    try:
        yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(theirs)
        BaseContainer._resolvers = resolvers


@contextmanager
def _hydra(args: argparse.Namespace) -> Iterator[Hydra]:
    if args.config_dir and not Path(args.config_dir).is_dir():
        raise UserError(f"--config-dir {args.config_dir} is not a folder.")
    with _own_singletons():
        version.setbase("1.3")
        main = str(Path(args.config_path).absolute()) if args.config_path else f"chainrule://{CONF}"
        path = create_config_search_path(main)
        if args.config_dir:  # ahead of ours: Hydra would let a built-in of the same name win silently
            theirs = f"file://{Path(args.config_dir).absolute()}"
            path.prepend("command-line", theirs, SearchPathQuery(provider="main"))
        try:
            yield Hydra.create_main_hydra2("train", path)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise _refusal(error) from None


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


def _overrides_for(data: object, hydra: Hydra, name: str, overrides: list[str]) -> list[str]:
    """Data in memory becomes a file, which workers, clusters and a later call can read."""
    keys = {line.partition("=")[0].lstrip("+"): line for line in overrides}
    for key in keys.keys() & {"data", "data.path"}:
        raise UserError(f"{keys[key]} names other data than the argument data=... Leave one of them out.")
    place = [keys[key] for key in ("experiment", "output_dir") if key in keys]
    output_dir = str(hydra.compose_config(name, place, RunMode.MULTIRUN).output_dir)
    return store_in_memory(data, Path(output_dir).expanduser() / ".data")


def _bad_flag(message: str) -> NoReturn:
    raise UserError(
        f"{message}. Settings are written KEY=VALUE, as optim.lr=0.1: see chainrule train --help."
    )


def run_hydra(argv: Sequence[str], task: Task, data: object = None) -> None:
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
        if data is not None:
            overrides = _overrides_for(data, hydra, name, overrides) + overrides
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


def compose(*overrides: str) -> list[Run]:
    """The runs of a grid, composed and checked. They have no identity or folder yet."""
    runs: list[Run] = []

    def collect(batch: list[Run]) -> list[Run]:
        runs.extend(batch)
        return batch

    run_hydra(["-m", *overrides, "search=grid"], Task(collect))
    return runs
