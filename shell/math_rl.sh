#!/usr/bin/env bash
# oat's reference run, Dr. GRPO on MATH: bash shell/math_rl.sh [flags]
# The environment overrides the variables, and later flags override earlier ones.
set -euo pipefail

local_or_hub() { if [ -d "$1" ]; then echo "$1"; else echo "$2"; fi; }

# With a --preset among the user's flags, the flags that choose the method yield to it.
preset=
if [[ " $* " =~ .*\ --preset[\ =]([a-z]+) ]]; then preset=${BASH_REMATCH[1]}; fi
method() { if [ -n "$preset" ]; then echo "--default $1=$2"; else echo "--$1 $2"; fi; }

GPUS=${GPUS:-8}
MODEL=${MODEL:-deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B}
# oat's template suits only its own model's family.
if [[ $MODEL == *R1-Distill-Qwen* && " $* " != *" --pretrain"[\ =]* ]]; then fitting=r1_distill_qwen; else fitting=auto; fi
TEMPLATE=${TEMPLATE:-$fitting}
MAX_LENGTH=${MAX_LENGTH:-4096}
PROMPT_DATA=${PROMPT_DATA:-$(local_or_hub ./data/train/math_12k lkevinzc/math-12k)}
EVAL_DATA=${EVAL_DATA:-$(local_or_hub ./data/evaluation_suite lkevinzc/math-eval)}
RUN_NAME=${RUN_NAME:-RLVR-${preset:-DrGRPO}-$MODEL-$PROMPT_DATA}

# These are oat's flags, less those for memory, which are planned for the model, the lengths and the card.
exec grpo-train \
  $(method critic_type drgrpo) \
  --gpus "$GPUS" \
  --enable_prefix_caching \
  --collocate \
  --flash-attn \
  --bf16 \
  --rnd-seed \
  $(method learning_rate 0.000001) \
  $(method lr_scheduler constant) \
  $(method num_ppo_epochs 1) \
  $(method beta 0) \
  --oracle_type reward \
  --oracle math \
  --pretrain "$MODEL" \
  --prompt_template "$TEMPLATE" \
  --zero-stage 2 \
  --prompt_data "$PROMPT_DATA" \
  --train_split train \
  --input_key problem \
  --output_key answer \
  --max-train 9999999 \
  --num_prompt_epoch 20 \
  --prompt_max_length 1024 \
  $(method num_samples 8) \
  --temperature 1 \
  --top_p 1 \
  --generate_max_length "$MAX_LENGTH" \
  --save_steps -1 \
  $(method train_batch_size 128) \
  $(method rollout_batch_size 128) \
  --eval_batch_size 200 \
  --eval_steps 16 \
  --eval_temperature 0 \
  --eval_top_p 0.95 \
  --eval_n 1 \
  --eval_generate_max_length "$MAX_LENGTH" \
  --eval_data "$EVAL_DATA" \
  --eval_input_key input \
  --use-wb \
  --wb-run-name "$RUN_NAME" \
  "$@"
