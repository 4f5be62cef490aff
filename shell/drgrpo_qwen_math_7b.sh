#!/usr/bin/env bash
# Dr. GRPO (arXiv:2503.20783) on Qwen2.5-Math-7B. The paper keeps MATH's levels 3 to 5: name them in PROMPT_DATA.
set -euo pipefail
export MODEL=${MODEL:-Qwen/Qwen2.5-Math-7B}
exec bash "$(dirname "$0")/drgrpo_qwen_math_1.5b.sh" "$@"
