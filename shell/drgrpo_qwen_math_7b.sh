#!/usr/bin/env bash
# Dr. GRPO on Qwen2.5-Math-7B.
set -euo pipefail
export MODEL=${MODEL:-Qwen/Qwen2.5-Math-7B}
exec bash "$(dirname "$0")/drgrpo_qwen_math_1.5b.sh" "$@"
