"""Sending stacks to where they train: this process, worker processes or a cluster."""

from collections.abc import Sequence

from chainrule import interrupts
from chainrule.sweep.attempt import Outcome, Plan
from chainrule.sweep.progress import SweepProgress
from chainrule.sweep.workers import Workers
from chainrule.training.hardware import Hardware


class Dispatcher:
    """Workers take seconds to start, so they serve all the batches of a search, until `close`."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self._workers = hardware, Workers(hardware)

    def __call__(self, plans: Sequence[Plan]) -> list[Outcome]:
        with interrupts.deferred(), SweepProgress(sum(len(plan.runs) for plan in plans)) as progress:

            def report(plan: Plan, share: float) -> None:
                progress.update(plan.entry.path, share * len(plan.runs))

            if plans and plans[0].runs[0].config.cluster.name != "none":
                from chainrule.sweep.cluster import submit_and_wait

                return submit_and_wait(plans, self.hardware, report)
            return self._workers.train(plans, report)

    def close(self) -> None:
        self._workers.close()
