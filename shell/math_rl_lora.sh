#!/usr/bin/env bash
# The reference run with LoRA adapters, which want about ten times the learning rate.
set -euo pipefail
export RUN_NAME=${RUN_NAME:-RLVR-DrGRPO-LoRA}
exec bash "$(dirname "$0")/math_rl.sh" \
  --lora_rank "${LORA_RANK:-32}" \
  --lora_alpha "${LORA_ALPHA:-32}" \
  --learning_rate 0.00001 \
  "$@"
