"""Kills a sweep at random moments, starts it again, and checks that it ends as an undisturbed one does."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

SWEEP = (
    "-m seed=range(4) optim.lr=0.02,0.2 model.dropout=0.1,0.4 trainer.patience=4,null "
    "model.hidden=[32],[24,16] optim.schedule=cosine trainer.max_epochs=30 "
    "trainer.checkpoint_seconds=0.1 trainer.accelerator=cpu name=sweep"
)


def start(output: Path, keys: list[str]) -> tuple[subprocess.Popen, float]:
    """The command, once it has finished its imports and printed its first line, and when that was."""
    line = [sys.executable, "-u", "-m", "chainrule", "train", *SWEEP.split(), *keys, f"output_dir='{output}'"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process, time.monotonic()


def finish(output: Path, keys: list[str]) -> float:
    process, began = start(output, keys)
    process.communicate()
    assert process.returncode == 0
    return time.monotonic() - began


def contents(sweep: Path) -> dict:
    found: dict = {"results": (sweep / "results.csv").read_text().replace(str(sweep.parent), "")}
    for path in sweep.glob("*/curves.json"):
        kept = path.with_name("best.ckpt")  # a pruned run has none
        weights = torch.load(kept)["state_dict"] if kept.exists() else {}
        files = sorted(path.parent.glob("*.training"))
        events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
        found[path.parent.name] = (
            {name: tensor.numpy().tobytes() for name, tensor in weights.items()},
            json.loads(path.read_text()),
            [(event.step, event.summary.SerializeToString()) for event in events if event.summary.value],
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("keys", nargs="*", help="further overrides, such as search=halving")
    args = parser.parse_args()
    kills, keys, rng = args.kills, args.keys, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        calm, rough = Path(scratch, "calm"), Path(scratch, "rough")
        seconds, wanted = finish(calm, keys), contents(calm / "sweep")
        killed = sweeps = 0
        while killed < kills:
            shutil.rmtree(rough, ignore_errors=True)
            # results.csv is written once training is over, and later kills would prove little.
            while killed < kills and not (rough / "sweep" / "results.csv").exists():
                process, _ = start(rough, keys)
                try:
                    process.communicate(timeout=rng.uniform(0, seconds / 2))
                    break
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.communicate()
                    killed += 1
            finish(rough, keys)
            sweeps += 1
            if contents(rough / "sweep") != wanted:
                sys.exit(f"Sweep {sweeps} differs from the undisturbed one, after {killed} kills in all.")
    print(f"{killed} kills over {sweeps} sweeps: weights, results, curves and events are the same bits.")


if __name__ == "__main__":
    main()
