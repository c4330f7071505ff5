"""From the sweep that Hydra hands over to batches of composed runs, for each kind of search."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, cast

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from chainrule.config.cluster import Halving, Optuna, Random
from chainrule.errors import UserError
from chainrule.runs.run import Run
from chainrule.sweep.composer import Composer, current_run, full_config
from chainrule.sweep.halving import Train, halve
from chainrule.sweep.portfolio import portfolio_jobs
from chainrule.sweep.search import Space, grid, optuna_search, require_few_runs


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
            return grid([self.composer.parse(line) for line in as_overrides(params) + lines])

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
        overrides = [self.composer.parse(line) for line in as_overrides(preset) + arguments]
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


def as_overrides(params: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in params.items()]
