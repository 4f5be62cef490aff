#!/usr/bin/env bash
# Presets × seeds as one Slurm array, each task as in math_rl.sbatch:
#   PRESETS="drgrpo grpo" SEEDS="1 2 3" sbatch --array 0-5 shell/study.sbatch [flags]
#   grpo-train --compare 'runs/study_<array job id>/*'
#SBATCH --job-name=grpo-study
#SBATCH --array=0-5
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

read -ra presets <<<"${PRESETS:-drgrpo grpo}"
read -ra seeds <<<"${SEEDS:-1 2 3}"
runs=$((${#presets[@]} * ${#seeds[@]}))
if ((SLURM_ARRAY_TASK_ID >= runs)); then
  echo "Error: ${#presets[@]} presets × ${#seeds[@]} seeds need --array 0-$((runs - 1))." >&2
  exit 2
fi
if ((SLURM_ARRAY_TASK_COUNT < runs)); then
  echo "Warning: this array holds $SLURM_ARRAY_TASK_COUNT of the study's $runs runs; all are --array 0-$((runs - 1))." >&2
fi

preset=${presets[SLURM_ARRAY_TASK_ID / ${#seeds[@]}]}
seed=${seeds[SLURM_ARRAY_TASK_ID % ${#seeds[@]}]}
exec bash shell/math_rl.sbatch --preset "$preset" --seed "$seed" --no-rnd_seed \
  --wb_run_name "${preset}_seed$seed" --save_path "runs/study_$SLURM_ARRAY_JOB_ID" "$@"
