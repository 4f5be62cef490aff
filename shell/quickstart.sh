#!/usr/bin/env bash
# Make a venv, install grpo-train and run the demo: bash shell/quickstart.sh [flags]
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"
use_venv ""
exec grpo-train --demo "$@"
