#!/usr/bin/env bash
# DAPO's objective and data, with a smaller model and shorter responses than the paper's.
set -euo pipefail
exec grpo-train \
  --preset dapo \
  --gpus "${GPUS:-8}" \
  --pretrain "${MODEL:-Qwen/Qwen2.5-7B}" \
  --prompt_data "${PROMPT_DATA:-BytedTsinghua-SIA/DAPO-Math-17k}" \
  --dedup \
  --prompt_template chat \
  --answer_format answer_line \
  --incorrect_reward -1 \
  --num_prompt_epoch 20 \
  --prompt_max_length 2048 \
  --generate_max_length "${MAX_LENGTH:-8192}" \
  --rollout_batch_size 512 \
  --train_batch_size 512 \
  --learning_rate 0.000001 \
  --lr_scheduler constant \
  --enable_prefix_caching \
  --save_steps 20 \
  --save_ckpt \
  "$@"
