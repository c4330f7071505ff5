"""Times chainrule beside its peers, and prints the tables of docs/benchmarks.md: python scripts/benchmark"""

import argparse
import importlib.util
import os
import platform
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import commands
import torch
from contenders import OURS, Contenders
from convolutions import FORMS, time_forms
from limits import measure_limits, work_of
from workloads import MAIN, WIDE, Workload

PARTS = ("whole", "steady", "wide", "auto", "logging", "commands", "convolutions")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings: str) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


class Report:
    """One method for each part."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.device = args, scratch, torch.device(args.device)
        self.timer = Contenders(args.device, {"mnist": args.mnist, "fashion_mnist": args.fashion}, scratch)
        self.limits = measure_limits(self.device)
        if importlib.util.find_spec("jax") is None:
            args.without.append("jax")

    def heading(self) -> None:
        on_gpu, limits = self.device.type == "cuda", self.limits
        machine = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} {platform.machine()} cores"
        names = [name for name in ("torch", "lightning", "jax") if importlib.util.find_spec(name)]
        print(
            f"{machine}; Python {platform.python_version()}", *(f"{n} {version(n)}" for n in names), sep=", "
        )
        print(f"Float32 matmul: {limits.flops / 1e9:,.0f} GFLOP/s. Copy: {limits.bandwidth / 1e9:,.0f} GB/s.")
        print("Steady figures are ms per run and epoch, with the accuracy reached; peers train for less.")

    def _sized(self, workload: Workload) -> Workload:
        return workload.for_gpu() if self.device.type == "cuda" else workload

    def _chosen(self, workloads: dict[str, Workload]) -> list[tuple[str, Workload]]:
        return [
            (title, self._sized(each))
            for title, each in workloads.items()
            if title in (self.args.only or workloads)
        ]

    def whole(self) -> None:
        workload, cache = self._sized(MAIN["digits"]), {"TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "cold")}
        time_ours = {
            choice: partial(self.timer.command, workload, 30, f"trainer.compile={choice}", **cache)
            for choice in ("auto", "true")
        }
        first = {choice: command() for choice, command in time_ours.items()}
        ours, jobs = {choice: [] for choice in time_ours}, []
        for _ in range(self.args.rounds):
            for choice, command in time_ours.items():
                ours[choice].append(command().whole)
            jobs.append(self.timer.peer("lightning", workload, 30).whole)
        runs, job = first["auto"].run_epochs // 30, median(jobs)
        table(
            "compile", "Lightning, one job", f"Lightning, {runs} jobs", "chainrule", "first command", "ratio"
        )
        for choice, times in ours.items():
            seconds = job, runs * job, median(times), first[choice].whole
            row(choice, *(f"{each:.4g} s" for each in seconds), f"{runs * job / median(times):.0f}×")

    def steady(self) -> None:
        self._side_by_side(MAIN, ["chainrule", "autograd", "lightning", "loop", "vmap", "jax", "tuned_vmap"])

    def wide(self) -> None:
        self._side_by_side(WIDE, ["chainrule", "one by one", "loop"])

    def _side_by_side(self, workloads: dict[str, Workload], names: list[str]) -> None:
        """Contenders take turns, since a machine's speed drifts. Each figure is the median of the rounds."""
        names = [name for name in names if name not in self.args.without]
        peers = [name for name in names if name not in OURS and name != "tuned_vmap"]
        table("workload", *names, "against the fastest peer", "of the matmul rate", "of the floor")
        for title, workload in self._chosen(workloads):
            first = {name: self.timer.steady(name, workload) for name in names}
            fastest = min(peers, key=lambda name: first[name].epoch)
            # Only those that decide a ratio are timed again.
            close = [name for name in peers if name == "loop" or first[name].epoch < 2 * first[fastest].epoch]
            again = [name for name in names if name in ("chainrule", "one by one", *close)]
            rounds = [first] + [
                {name: self.timer.steady(name, workload) for name in again}
                for _ in range(self.args.rounds - 1)
            ]
            epoch = {name: median(each[name].epoch for each in rounds if name in each) for name in names}
            cells = [f"{epoch[name] * 1e3:.4g} ({first[name].accuracy:.0%})" for name in names]
            cells[0] += ", compiled" * first["chainrule"].compiled
            fastest = min(peers, key=epoch.__getitem__)
            flops, traffic = work_of(self.timer.arguments(workload))
            arithmetic, ours = flops / self.limits.flops, epoch["chainrule"]
            shares = arithmetic / ours, max(arithmetic, traffic / self.limits.bandwidth) / ours
            row(
                title,
                *cells,
                f"{epoch[fastest] / ours:.2f}× {fastest}",
                *(f"{share:.0%}" for share in shares),
            )

    def auto(self) -> None:
        table("workload", "epochs", "auto", "true", "false", "auto over the better")
        for title, workload in self._chosen(MAIN):
            self.timer.command(workload, 1, "trainer.compile=true")
            for epochs, rounds in ((workload.short, self.args.rounds), (workload.long, 1)):
                choices = [f"trainer.compile={choice}" for choice in ("auto", True, False)]
                times = [
                    [self.timer.command(workload, epochs, c).whole for c in choices] for _ in range(rounds)
                ]
                auto, *fixed = map(median, zip(*times, strict=True))
                row(title, epochs, *(f"{each:.2f} s" for each in (auto, *fixed)), f"{auto / min(fixed):.2f}")

    def logging(self) -> None:
        table("workload, 30 epochs", "training", "logging and checkpoints in it", "the summary after it")
        for title in ("digits", "table", "fashion"):
            arguments = [
                *self.timer.arguments(self._sized(MAIN[title])),
                "trainer.max_epochs=30",
                f"name={title}",
            ]
            seconds = commands.logging_share(arguments, self.scratch)
            shares = (f"{seconds[part] / seconds['training']:.1%}" for part in ("logging", "summary"))
            row(title, f"{seconds['training']:.1f} s", *shares)

    def commands(self) -> None:
        table("command", "time", "peak memory")
        for title, seconds, megabytes in commands.commands(self.scratch):
            row(title, f"{seconds:.2f} s", f"{megabytes:,.0f} MB")
        table("stack", "memory beyond start-up", "weights, optimizer, best weights, activations", "ratio")
        for title, peak, needed in commands.stack_memory(self.scratch):
            row(title, f"{peak:,.0f} MB", f"{needed:,.0f} MB", f"{peak / needed:.1f}")

    def convolutions(self) -> None:
        table("runs × inputs → channels, kernel, side", *FORMS)
        for shape, seconds in time_forms(self.device):
            row(shape, *(f"{each * 1e3:.3g} ms" for each in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    for name in ("--mnist", "--fashion"):
        parser.add_argument(name, type=os.path.abspath, metavar="ROOT", help="default: download")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(args, Path(scratch))
        report.heading()
        for part in args.parts:
            getattr(report, part)()


if __name__ == "__main__":
    main()
