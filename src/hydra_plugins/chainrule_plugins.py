"""Every Hydra app on the machine imports this module, so it imports chainrule only when it is used."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra._internal.core_plugins import file_config_source
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

if TYPE_CHECKING:
    from chainrule.sweep.task import Task


class BuiltInSource(file_config_source.FileConfigSource):
    """The built-in conf/ as Hydra sees it: each file, over the schema's defaults for the keys it brings."""

    @staticmethod
    def scheme() -> str:
        return "chainrule"

    def load_config(self, config_path: str) -> ConfigResult:
        from chainrule.config.defaults import option_defaults, shared_defaults

        result = super().load_config(config_path)
        group, is_global = config_path.rpartition("/")[0], result.header["package"] == "_global_"
        defaults = {} if group else shared_defaults()
        if group and (name := OmegaConf.select(result.config, f"{group}.name" if is_global else "name")):
            own = {"name": name, **option_defaults(group, name)}
            defaults = {group: own} if is_global else own
        result.config = OmegaConf.merge(defaults, result.config)
        return result


class OwnSource(file_config_source.FileConfigSource):
    """A folder of the user's configs."""

    @staticmethod
    def scheme() -> str:
        return "chainrule-own"

    def load_config(self, config_path: str) -> ConfigResult:
        from chainrule.sweep.arguments import check_yaml

        if self.is_config(config_path):
            check_yaml(Path(self.path, self._normalize_file_name(config_path)))
        return super().load_config(config_path)


def _our_task(function: TaskFunction, context: HydraContext, config: DictConfig) -> "Task":
    from chainrule.sweep.task import Task

    if not isinstance(function, Task):
        raise HydraException("The stacked launcher and sweeper work only under `chainrule train`.")
    function.setup(context, config)
    return function


class StackedLauncher(Launcher):
    """Hands all of a batch's jobs to chainrule at once."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.task = _our_task(task_function, hydra_context, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self.task.launch(job_overrides, initial_job_idx)


class StackedSweeper(Sweeper):
    """Launches a whole grid as one batch, or a search as several."""

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.task = _our_task(task_function, hydra_context, config)
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        assert self.launcher
        return self.task.sweep(dict(self.params), arguments, self.launcher)


_store = partial(ConfigStore.instance().store, name="stacked", provider="chainrule")
_store(group="hydra/launcher", node={"_target_": f"{__name__}.StackedLauncher"})
_store(group="hydra/sweeper", node={"_target_": f"{__name__}.StackedSweeper", "params": None})
