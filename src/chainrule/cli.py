"""The `chainrule` command. Each subcommand imports what it needs, so that none waits for torch in vain."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from chainrule import interrupts
from chainrule.errors import UserError, disk_is_full
from chainrule.phrases import printable
from chainrule.process import heavy_imports, printable_output, tune_process, working_directory_on_path


def _train(argv: Sequence[str]) -> int:
    from chainrule.sweep.sweep import train

    if (records := train(argv)) is None:
        return 0
    statuses = {record.status for record in records}
    return 0 if "finished" in statuses and statuses <= {"finished", "diverged", "pruned"} else 1


def _columns(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print("usage: chainrule columns [KEY=VALUE ...]\n\nTakes the keys of chainrule train.")
        return 0
    from chainrule.data import dataset_for
    from chainrule.phrases import printable
    from chainrule.sweep.app import compose

    columns = dataset_for(compose(*argv)[0].config).columns
    if not columns:
        raise UserError("Only a table has columns. Name one with data=table data.path=PATH data.target=NAME.")
    names = [printable(name) for name in columns]
    width = min(max(map(len, names)), 40)
    print(*(f"{name:<{width}}  {use}" for name, use in zip(names, columns.values(), strict=True)), sep="\n")
    return 0


def _gradcheck(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print("usage: chainrule gradcheck [KEY=VALUE ...]\n\nTakes the keys of chainrule train.")
        return 0
    from chainrule.config.classes import import_named_classes
    from chainrule.data import dataset_for
    from chainrule.sweep.app import compose

    runs = compose(*argv)
    with heavy_imports():
        from chainrule.build import gradient_checks
        from chainrule.engine.gradcheck import TOLERANCE

    checks = []
    for run in runs:
        import_named_classes(run.config)
        if len(runs) > 1:
            print(*run.composed["hydra"]["overrides"]["task"][:-1])
        found = gradient_checks(run.config, dataset_for(run.config))
        print(f"{'parameter':<28}{'shape':<20}relative error")
        for check in found:
            shape = " x ".join(map(str, check.shape))
            print(f"{check.parameter:<28}{shape:<20}{check.error:.1e}  {'ok' if check.passed else 'WRONG'}")
        checks += found
    if wrong := sum(not check.passed for check in checks):
        print(f"{wrong} of {len(checks)} gradients differ from autograd's by more than {TOLERANCE:g}.")
    else:
        print(
            f"All {len(checks)} gradients match autograd's in float64."
            if checks
            else "No weight here is learned."
        )
    return 1 if wrong else 0


def _compare(args: argparse.Namespace) -> None:
    from chainrule.report.compare import compare

    compare(args.sweep, args.metric, args.top, args.csv, args.data, args.markup)


def _predict(args: argparse.Namespace) -> None:
    from chainrule.inference.predict import is_stdout, predict_file

    options = args.ensemble, args.keep, args.set, args.data, args.threshold
    lines = predict_file(args.path, args.input, args.output, *options)
    print(*lines, sep="\n", file=sys.stderr if is_stdout(args.output) else sys.stdout)


def _evaluate(args: argparse.Namespace) -> None:
    from chainrule.inference.evaluate import evaluate
    from chainrule.inference.serving import serve

    evaluation = evaluate(serve(args.path, args.ensemble, args.data), args.input, args.set, args.threshold)
    folder = args.output.expanduser()
    if not args.csv:
        print(*evaluation.report(folder, args.importance), sep="\n")
        return
    if args.importance:
        evaluation.importance(folder)
    print(
        *evaluation.notes,
        *[f"Wrote the importances to {folder}"] * args.importance,
        sep="\n",
        file=sys.stderr,
    )
    print(evaluation.csv(), end="")


def _export(args: argparse.Namespace) -> None:
    from chainrule.inference.export import export_onnx

    print(*export_onnx(args.path, args.output, args.raw, args.ensemble, args.data), sep="\n")


def _ensemble(args: argparse.Namespace) -> None:
    from chainrule.inference.ensemble import pick_ensemble

    print(*pick_ensemble(args.sweep, args.data, args.metric), sep="\n")


def _threshold(text: str) -> float | str:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    if text.lower() != "f1":
        raise argparse.ArgumentTypeError(f"{text} is neither f1 nor a probability from 0 to 1")
    return "f1"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


class _Version(argparse.Action):
    """argparse's own would have every command read the installed packages' metadata."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("chainrule", version("chainrule"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "chainrule", description="Train a whole Hydra sweep as one stacked network."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands.add_parser("train", help="train a run, or with -m a sweep")
    commands.add_parser("gradcheck", help="check a config's hand-written gradients against autograd")
    commands.add_parser("columns", help="list a table's columns, and how each is read")

    compare = commands.add_parser("compare", help="rank a sweep's configs")
    compare.add_argument("sweep", type=Path, help="the sweep's folder")
    compare.add_argument("--metric", help="the validation metric to rank by")
    compare.add_argument("--top", type=_count, metavar="N", help="show the best N configs")
    compare.add_argument(
        "--data", type=_count, default=1, metavar="N", help="rank other data, by its listed number"
    )
    form = compare.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV and nothing else")
    for markup in ("Markdown", "LaTeX"):
        flag, text = markup.lower(), f"print the table in {markup}"
        form.add_argument(f"--{flag}", dest="markup", action="store_const", const=flag, help=text)
    compare.set_defaults(run=_compare)

    _add_model_commands(commands)
    parser.set_defaults(commands=list(commands.choices))
    return parser


def _add_model_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    ensemble = commands.add_parser("ensemble", help="pick runs greedily by their validation predictions")
    ensemble.add_argument("sweep", type=Path, help="the sweep's folder")
    ensemble.add_argument("--metric", help="the validation metric to pick by; default: the objective")
    ensemble.set_defaults(run=_ensemble)

    predict = commands.add_parser("predict", help="apply a trained model to new rows")
    evaluate = commands.add_parser("evaluate", help="score a trained model on new labelled rows")
    export = commands.add_parser("export", help="write a trained model as ONNX")
    served = [
        (predict, _predict, "predictions.csv"),
        (evaluate, _evaluate, "evaluation"),
        (export, _export, "model.onnx"),
    ]
    for command, run, output in served:
        command.add_argument(
            "path", type=Path, help="a run's folder, or a sweep's for its ensemble or winner"
        )
        command.add_argument("-o", "--output", type=Path, default=Path(output), help=f"default: {output}")
        command.add_argument("--ensemble", type=_count, metavar="N", help="average the best N runs instead")
        command.set_defaults(run=run)
    for command in (ensemble, predict, evaluate, export):
        command.add_argument(
            "--data", type=_count, default=1, metavar="N", help="as compare numbers the data"
        )
        text = "holds the runs' own layers"
        command.add_argument(
            "--import", dest="modules", action="append", default=[], metavar="MODULE", help=text
        )
    for command in (predict, evaluate):
        command.add_argument("input", type=Path, help="a table, an .npz file, an image or a folder of images")
        text = "how to read the input, as data.decimal=comma"
        command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)
        text = "the probability that decides for the second class; f1 takes it from the validation rows"
        command.add_argument("--threshold", type=_threshold, metavar="T|f1", help=text)
    predict.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy it to the output"
    )
    evaluate.add_argument("--csv", action="store_true", help="print the metrics as CSV, and nothing else")
    evaluate.add_argument("--importance", action="store_true", help="shuffle each column, and score again")
    export.add_argument("--raw", action="store_true", help="take raw columns, and prepare them in the graph")


def _complete() -> int:
    """The shell's completion calls `chainrule -sc query=SHELL`, and Hydra knows nothing of subcommands."""
    words = os.environ.get("COMP_LINE", "").split(" ")[1:] or [""]
    if len(words) == 1:
        print(*(name for name in _parser().get_default("commands") if name.startswith(words[0])), sep="\n")
    elif words[0] in _TAKES_OVERRIDES:
        from chainrule.sweep.app import completions

        print(*completions([word for word in words[1:-1] if word], words[-1]), sep="\n")
    return 0


# Hydra reads their arguments.
_TAKES_OVERRIDES = {"train": _train, "gradcheck": _gradcheck, "columns": _columns}


def _dispatch(argv: Sequence[str]) -> int:
    if argv and argv[0] in ("-sc", "--shell-completion"):
        return _complete() if argv[-1].startswith("query=") else _train(argv)
    args = None if argv and argv[0] in _TAKES_OVERRIDES else _parser().parse_args(argv)
    with working_directory_on_path(), printable_output():
        if args is None:
            return _TAKES_OVERRIDES[argv[0]](argv[1:])
        for module in getattr(args, "modules", []):
            from chainrule.config.classes import import_module

            import_module(module)
        args.run(args)
    return 0


def run(argv: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    status = 1
    try:
        return _dispatch(argv)
    except UserError as error:
        message = str(error)
    except (interrupts.Interrupted, KeyboardInterrupt):
        message = "Interrupted. Run the same command again to carry on."
        status = 128 + next(iter(interrupts.received), 2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
        if disk_is_full(error):
            message += " Finished runs are safe: make room on the disk, and run the same command again."
    print(f"chainrule: {printable(message)}", file=sys.stderr)
    return status


def _exit_at_once(status: list[int]) -> None:
    """Taking torch's modules apart takes a sixth of a second. Only the user's own might hold an open file."""
    if status and "torch" in sys.modules:
        from chainrule.config.classes import own_modules

        if not own_modules():
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status[0])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' labels may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_process()
    status: list[int] = []
    atexit.register(_exit_at_once, status)  # now, so that it runs after the libraries' own handlers
    status.append(run(sys.argv[1:]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a late Ctrl-C would land in torch's teardown
    gc.freeze()  # or the exit would walk all that the compiler has made
    sys.exit(status[0])
