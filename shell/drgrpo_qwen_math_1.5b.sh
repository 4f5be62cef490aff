#!/usr/bin/env bash
# Dr. GRPO on Qwen2.5-Math-1.5B, whose context is 4,096 tokens.
set -euo pipefail
export MODEL=${MODEL:-Qwen/Qwen2.5-Math-1.5B} MAX_LENGTH=${MAX_LENGTH:-3000}
exec bash "$(dirname "$0")/math_rl.sh" "$@"
