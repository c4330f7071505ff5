"""Running Hydra over conf/, with its errors cut down to a line or two."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from chainrule.config.check import GROUPS, unknown_key
from chainrule.config.cluster import Halving, Optuna, Random
from chainrule.config.defaults import CONF, implied_options
from chainrule.config.keys import flatten
from chainrule.data import store_in_memory
from chainrule.errors import UserError, did_you_mean
from chainrule.inference.serving import resolve_starts
from chainrule.runs.run import Run
from chainrule.sweep.arguments import local_configs, parse, parser
from chainrule.sweep.composer import Composer, current_run, full_config
from chainrule.sweep.halving import Train, halve
from chainrule.sweep.portfolio import portfolio_jobs
from chainrule.sweep.search import Space, grid, optuna_search, require_few_runs

_DEFAULT_FOLDERS = {  # Hydra's, which a primary config of the user's may leave in place
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}
_PLUGINS = {
    "launcher": "Use trainer.devices=N for processes, or cluster=slurm.",
    "sweeper": "Use search=optuna, search=random or search=halving.",
}


class Task:
    """Hydra's task function. Hydra calls it with one config, and our launcher with all of a batch's jobs."""

    def __init__(self, train: Train, check_ahead: Callable[[list[Run]], object] = list) -> None:
        self.train = train
        self.check_ahead = check_ahead  # is shown the kinds of run that will come in several batches
        self.error: Exception | None = None
        self._now = datetime.now()

    def __call__(self, config: DictConfig) -> Run | None:
        """An error is held for later: Hydra would print a line of its own, and go on with the next job."""
        self._stop_the_clock()
        try:
            return None if self.error else self.train([current_run(config)], None)[0]
        except Exception as error:
            self.error = error
            return None

    def setup(self, context: HydraContext, config: DictConfig) -> None:
        self.config, self.callbacks = config, context.callbacks
        self.composer = Composer(context.config_loader, config)

    def _stop_the_clock(self) -> None:
        """`${now:...}` is one time for the whole command, so that a name which holds it names one folder."""
        OmegaConf.register_new_resolver("now", lambda pattern: self._now.strftime(pattern), replace=True)

    def _compose(self, jobs: Sequence[Sequence[str]], first: int = 0) -> list[Run]:
        self._stop_the_clock()
        runs = [self.composer.compose(overrides, number) for number, overrides in enumerate(jobs, first)]
        if len({self.config.search.name, *(run.config.search.name for run in runs)}) > 1:
            raise UserError("These runs differ in their search. Train each search in a command of its own.")
        return runs

    def _grid(self, preset: dict[str, Any], arguments: list[str]) -> list[list[str]]:
        """A swept experiment brings a sweep of its own. The command line wins over any preset's."""

        def expand(params: dict[str, Any], lines: list[str]) -> list[list[str]]:
            return grid([self.composer.parse(line) for line in _lines(params) + lines])

        jobs = []
        for job in expand(preset, arguments):
            own = self.composer.preset_sweeps(job)
            added = {key: value for key, value in own.items() if key not in preset}
            jobs += expand(added, job) if added else [job]
            require_few_runs(len(jobs), "grid")
        return jobs

    def sweep(self, preset: dict[str, Any], arguments: list[str], launcher: Launcher) -> list[Run]:
        def launch(jobs: list[list[str]], first: int) -> list[Run]:
            returns = launcher.launch(jobs, first)
            if self.error:
                raise self.error
            return [returned.return_value for returned in returns]

        kind, one_by_one = self.config.search.name, type(launcher).__name__ == "BasicLauncher"
        if kind == "halving" and one_by_one:
            raise UserError("search=halving ranks all runs together. Leave out hydra/launcher=basic.")
        overrides = [self.composer.parse(line) for line in _lines(preset) + arguments]
        if kind == "grid" or (kind == "halving" and not any(each.is_interval_sweep() for each in overrides)):
            jobs = self._grid(preset, arguments)
        elif kind == "portfolio":
            own = self._grid(preset, arguments)
            jobs = [
                job for pair in zip(own, self._compose(own), strict=True) for job in portfolio_jobs(*pair)
            ]
        else:
            space = Space(overrides)
            if any(self.composer.preset_sweeps(job).keys() - preset.keys() for job in space.corners()):
                raise UserError("These experiments have sweeps of their own. Search each in its own command.")
            corners = self._compose(space.corners())
            search = cast(Optuna | Random | Halving, corners[0].config.search)
            require_few_runs(search.trials * len(space.repeats), "search")
            if isinstance(search, Optuna):
                self.check_ahead(corners)
                return optuna_search(space, search, corners[0].config.objective, launch)
            jobs = space.draws(search.trials, search.seed)
        if one_by_one:  # it would check each job only as it starts
            self.check_ahead(self._compose(jobs))
        return launch(jobs, 0)

    def launch(self, jobs: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        runs = self._compose(jobs, first)
        # A DictConfig takes milliseconds to build, and only Hydra's callbacks read one.
        configs = [full_config(run.composed) for run in runs] if self.callbacks.callbacks else []
        for config in configs:
            self.callbacks.on_job_start(config=config, task_function=self)
        search = runs[0].config.search
        records = halve(runs, search, self.train) if isinstance(search, Halving) else self.train(runs, None)
        returns = [
            JobReturn(overrides, task_name="train", status=JobStatus.COMPLETED, _return_value=run)
            for overrides, run in zip(jobs, records, strict=True)
        ]
        for config, returned in zip(configs, returns, strict=False):
            returned.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            returned.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
            self.callbacks.on_job_end(config=config, job_return=returned)
        return returns


def _lines(params: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in params.items()]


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
    if isinstance(error, MissingMandatoryValue):
        return UserError(f"{error.full_key} has no value. Give it one: {error.full_key}=...")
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
    def own(folder: str | Path) -> str:
        return f"chainrule-own://{Path(folder).absolute()}"

    with _own_singletons():
        version.setbase("1.3")
        path = create_config_search_path(own(args.config_path) if args.config_path else f"chainrule://{CONF}")
        if found := (args.config_dir, True) if args.config_dir else local_configs(args.overrides, CONF):
            folder, wins = found  # Hydra's own flag would let a built-in of the same name win silently
            (path.prepend if wins else path.append)("command-line", own(folder), SearchPathQuery("main"))
        try:
            yield Hydra.create_main_hydra2("train", path)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise _refusal(error) from None
        except RecursionError:
            raise UserError("The config is nested too deeply, or refers to itself. Flatten it.") from None


def _check_hydra_settings(hydra: DictConfig) -> None:
    """Refuse what would have no effect, or would hide the runs from this process."""
    settings = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.masked_copy(hydra, ["run", "sweep"])))
    for key, folder in flatten(settings).items():
        if folder not in (".", "${output_dir}") and folder != _DEFAULT_FOLDERS.get(key):
            raise UserError(
                f"hydra.{key} has no effect, since runs go to <output_dir>/<name>. Set those two keys."
            )
    for group, way_out in _PLUGINS.items():
        if not hydra[group]._target_.startswith(("hydra_plugins.chainrule_plugins.", "hydra._internal.")):
            raise UserError(
                f"hydra/{group}={hydra.runtime.choices[f'hydra/{group}']} does not work here. {way_out}"
            )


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


def run_hydra(argv: Sequence[str], task: Task, data: object = None) -> None:
    args = parse(argv)
    name, overrides = args.config_name, args.overrides
    if name == "config" and not args.config_path:
        pairs = (line.lstrip("+~").partition("=") for line in overrides)
        overrides = _lines(implied_options({key: value for key, _, value in pairs})) + overrides
    with _hydra(args) as hydra:
        if data is not None:
            overrides = _overrides_for(data, hydra, name, overrides) + overrides
        if args.help:
            hydra.app_help(name, parser(), args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser(), args)
        elif args.cfg:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, overrides)
        else:
            _train(hydra, name, overrides, task, args.multirun)


def _train(hydra: Hydra, name: str, overrides: list[str], task: Task, multirun: bool) -> None:
    as_sweep = _deferring_to_jobs(overrides, hydra)
    has_own_files = any(source.scheme() == "chainrule-own" for source in hydra.config_loader.get_sources())
    if not multirun or has_own_files or any("hydra" in line for line in overrides):  # else save the time
        settings = hydra.compose_config(name, as_sweep, RunMode.MULTIRUN).hydra
        _check_hydra_settings(settings)
        multirun = multirun or settings.mode == RunMode.MULTIRUN
    if multirun:
        hydra.multirun(name, task, [*as_sweep, "hydra.mode=MULTIRUN"], with_log_configuration=False)
    else:
        hydra.run(name, task, overrides, with_log_configuration=False)
    if task.error:
        raise task.error


def completions(earlier: list[str], word: str) -> list[str]:
    """The groups, options and keys that `word` may become. Hydra's own query fails on Python 3.14."""
    with suppress(UserError), _hydra(args := parse(earlier)) as hydra:
        group, equals, _ = word.partition("=")
        if equals:
            found = [f"{group}={option}" for option in hydra.config_loader.get_group_options(group)]
        else:
            config = hydra.compose_config(args.config_name, args.overrides, RunMode.MULTIRUN)
            keys = flatten(cast(dict[str, Any], OmegaConf.to_container(config)), without=["hydra"])
            found = [f"{key}=" for key in (*GROUPS, *keys)]
        return [each for each in found if each.startswith(word)]
    return []


def compose(*overrides: str) -> list[Run]:
    """The runs of a grid, composed and checked. They have no identity or folder yet."""
    runs: list[Run] = []

    def collect(batch: list[Run], until: int | None) -> list[Run]:
        runs.extend(batch)
        return batch

    run_hydra(["-m", *overrides, "search=grid"], Task(collect))
    resolve_starts(runs, {})
    return runs
