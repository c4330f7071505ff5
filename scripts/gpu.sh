#!/usr/bin/env bash
# Tries chainrule on a GPU, in the current Python environment, and writes outputs/gpu.md as it goes.
#   scripts/gpu.sh [PART...]    the parts are: command agree tests first steady
# Each part has a time limit, and all end within eight minutes. DEVICE=cpu rehearses them without a card.
# MNIST=FOLDER names that set's files, for a machine that cannot download them.
set -uo pipefail
cd "$(dirname "$0")/.."
device=${DEVICE:-cuda}
report=outputs/gpu.md
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

declare -A seconds=([command]=35 [agree]=100 [tests]=130 [first]=90 [steady]=105)
benchmark=(python scripts/benchmark --device "$device" --rounds 1 ${MNIST:+--mnist "$MNIST" --fashion "$MNIST"})
failed=0

# Runs a command within what is left of the part's time.
step() {
    timeout --kill-after 3 "$((deadline > SECONDS ? deadline - SECONDS : 1))" "$@" 2>&1 | tee -a "$report"
    local status=${PIPESTATUS[0]}
    if ((status)); then
        failed=1
        echo "**$( ((status == 124)) && echo "Out of time" || echo Failed):** \`$*\`" | tee -a "$report"
    fi
}

part_command() {
    step chainrule train -m "output_dir='$scratch'" "trainer.accelerator=$device" model.dropout=0.2 \
        model.width=16,24,32,48,64,80,96,128 model.depth=1,2,3 model.activation=relu,tanh,sigmoid
}

part_agree() {
    step python scripts/agree_with_cpu.py "$device"
    step python scripts/kill_and_resume.py --kills 1 "trainer.accelerator=$device"
}

part_tests() {
    if [[ $device == cuda ]]; then
        step python -m pytest -q -m gpu --numprocesses 4
    else
        step python -m pytest -q -m gpu
    fi
}

part_first() { step "${benchmark[@]}" first --only shapes module thousand --without loop; }

part_steady() { step "${benchmark[@]}" steady --without autograd lightning tuned_vmap vmap; }

(($#)) || set -- command agree tests first steady
for part; do
    [[ ${seconds[$part]:-} ]] || { echo "There is no part $part. Choose among: ${!seconds[*]}" >&2; exit 2; }
done
if [[ $device == cuda ]]; then
    python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device is visible.")' || exit
fi
mkdir -p outputs
for part; do
    began=$SECONDS deadline=$((SECONDS + ${seconds[$part]}))
    printf '\n## %s on %s\n\n' "$part" "$device" | tee -a "$report"
    "part_$part"
    printf '\n(%s s)\n' "$((SECONDS - began))" | tee -a "$report"
done
exit "$failed"
