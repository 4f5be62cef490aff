#!/usr/bin/env bash
# On-policy distillation of a larger model of the same family. The gold answers serve only to report accuracy.
set -euo pipefail
export MODEL=${MODEL:-Qwen/Qwen3-1.7B}
if [[ $MODEL == *Qwen3* && " $* " != *" --pretrain"[\ =]* ]]; then export TEMPLATE=${TEMPLATE:-qwen3}; fi
exec bash "$(dirname "$0")/math_rl.sh" \
  --preset distill \
  --teacher "${TEACHER:-Qwen/Qwen3-8B}" \
  --rollout_batch_size 512 \
  "$@"
