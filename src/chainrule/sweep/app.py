"""Running Hydra over conf/, with its errors cut down to a line or two."""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from chainrule.config.check import GROUPS, unknown_key
from chainrule.config.defaults import CONF, implied_options
from chainrule.config.keys import flatten
from chainrule.data import store_in_memory
from chainrule.errors import UserError, did_you_mean
from chainrule.inference.serving import resolve_starts
from chainrule.runs.run import Run
from chainrule.sweep.arguments import local_configs, parse, parser
from chainrule.sweep.task import Task, as_overrides

_DEFAULT_FOLDERS = {  # Hydra's, which a primary config of the user's may leave in place
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}
_PLUGINS = {
    "launcher": "Use trainer.devices=N for processes, or cluster=slurm.",
    "sweeper": "Use search=optuna, search=random or search=halving.",
}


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
        overrides = as_overrides(implied_options({key: value for key, _, value in pairs})) + overrides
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
