"""Trains a mixed sweep in float64 on a device and on the CPU, and compares: agree_with_cpu.py DEVICE"""

import subprocess
import sys
import tempfile

import pandas as pd

SWEEP = (
    "train -m seed=0,1 model.width=16,48 model.depth=1,2 model.activation=relu,gelu model.dropout=0.2 "
    "trainer.precision=64 trainer.max_epochs=5 logging.figures=false name=sweep"
)
TOLERANCE = 1e-6


def losses(device: str) -> pd.Series:
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "chainrule", *SWEEP.split(), f"trainer.accelerator={device}"]
        subprocess.run(line, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return pd.read_csv(f"{folder}/outputs/sweep/results.csv", index_col="run")["val/loss"]


if __name__ == "__main__":
    differences = (losses(sys.argv[1]) - losses("cpu")).abs()
    print(
        f"Over {len(differences)} runs, val/loss differs from the CPU's by at most {differences.max():.1e}."
    )
    sys.exit(0 if (differences <= TOLERANCE).all() else 1)
