#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark in the current Python environment, and writes outputs/gpu.md.
# Arguments go to the benchmark, such as: --mnist ROOT --only digits single
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device is visible.")'
python -m pytest -q -m gpu -n 4 tests/nn tests/engine tests/sweep/test_stacking.py
python scripts/benchmark whole steady convolutions --device cuda --rounds 1 --without autograd lightning tuned_vmap "$@" |
    tee outputs/gpu.md
