#!/usr/bin/env bash
# Dr. GRPO on Geometry3K's diagrams: bash shell/geometry.sh [flags]. docs/pictures.md has the rest.
set -euo pipefail
DATA=${DATA:-hiyouga/geometry3k}
exec grpo-train \
  --pretrain "${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}" \
  --prompt_data "$DATA" \
  --eval_data "$DATA" \
  --preset drgrpo \
  --fast \
  --max_image_tokens 1024 \
  --prompt_max_length 2048 \
  --generate_max_length "${MAX_LENGTH:-2048}" \
  --num_prompt_epoch 15 \
  --eval_steps 16 \
  "$@"
