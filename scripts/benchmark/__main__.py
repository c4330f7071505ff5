"""Times chainrule beside its peers, and prints the tables of docs/benchmarks.md: python scripts/benchmark"""

import argparse
import importlib.util
import math
import os
import platform
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

import commands
import torch
from contenders import OURS, Contenders
from convolutions import FORMS, time_forms
from limits import measure_limits, work_of
from workloads import FIRST, MAIN, WIDE, Workload

PARTS = ("first", "folds", "steady", "wide", "auto", "logging", "commands", "convolutions")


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

    def first(self) -> None:
        """Whole commands with default settings and an empty compile cache."""
        table("workload", "runs", "chainrule", "loop", "ratio", "Lightning", "ratio")
        for title, workload in self._chosen(FIRST):
            ours = [self.timer.first_command(workload, workload.long) for _ in range(self.args.rounds)]
            seconds, runs = median(each.whole for each in ours), ours[0].run_epochs // workload.long
            cells = [f"{seconds:.1f} s ({ours[0].accuracy:.0%})"]
            for name in ("loop", "lightning"):
                if name in self.args.without:
                    cells += ["", ""]
                    continue
                brief = name == "lightning" and title == "shapes"  # 72 whole jobs take many minutes
                peer = self.timer.script(name, replace(workload, short=2) if brief else workload, runs)
                cells += [f"{peer.whole:.1f} s ({peer.accuracy:.0%})", f"{peer.whole / seconds:.1f}×"]
            row(title, runs, *cells)

    def folds(self) -> None:
        seeds = Workload("digits", "optim.lr=0.01,0.03 model.dropout=0.2", 10, 30, 30)
        folds = replace(seeds, seeds=1, overrides=f"{seeds.overrides} data.folds=10 data.fold=range(10)")
        rounds = [
            [self.timer.first_command(each, 30).whole for each in (folds, seeds)]
            for _ in range(self.args.rounds)
        ]
        seconds = [median(times) for times in zip(*rounds, strict=True)]
        table("10 folds × 2 rates", "10 seeds × 2 rates", "ratio")
        row(*(f"{each:.1f} s" for each in seconds), f"{seconds[0] / seconds[1]:.2f}")

    def steady(self) -> None:
        self._side_by_side(
            MAIN, ["chainrule", "compiled", "autograd", "lightning", "loop", "vmap", "jax", "tuned_vmap"]
        )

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
            again = [name for name in names if name in ("chainrule", "compiled", "one by one", *close)]
            rounds = [first] + [
                {name: self.timer.steady(name, workload) for name in again}
                for _ in range(self.args.rounds - 1)
            ]
            epoch = {name: median(each[name].epoch for each in rounds if name in each) for name in names}
            cells = [f"{epoch[name] * 1e3:.4g} ({first[name].accuracy:.0%})" for name in names]
            fastest = min(peers, key=epoch.__getitem__)
            flops, traffic = work_of(self.timer.arguments(workload))
            arithmetic, ours = (
                flops / self.limits.flops,
                min(epoch["chainrule"], epoch.get("compiled", math.inf)),
            )
            shares = arithmetic / ours, max(arithmetic, traffic / self.limits.bandwidth) / ours
            row(
                title,
                *cells,
                f"{epoch[fastest] / ours:.2f}× {fastest}",
                *(f"{share:.0%}" for share in shares),
            )

    def auto(self) -> None:
        table("workload", "epochs", "auto, empty cache", "false", "ratio")
        for title, workload in self._chosen(MAIN):
            for epochs in self.args.epochs or (workload.short, workload.long, 10 * workload.long):
                auto, eager = (
                    self.timer.first_command(workload, epochs, f"trainer.compile={choice}").whole
                    for choice in ("auto", False)
                )
                row(title, epochs, f"{auto:.1f} s", f"{eager:.1f} s", f"{auto / eager:.2f}")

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
    parser.add_argument("--epochs", nargs="+", type=int, help="of the part `auto`")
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
