#!/usr/bin/env bash
# The reference run under Slurm, from the checkout and with grpo-train on the PATH:
#   sbatch [--nodes N] shell/math_rl.sbatch [flags]
# Ten minutes before the time limit it saves a checkpoint, requeues itself and carries on in the same run folder.
#SBATCH --job-name=grpo-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

recipe=${RECIPE:-shell/math_rl.sh}
# An array's last task has the whole array's job id, so a task is named by its place.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
stopped=$(mktemp -u "$PWD/.stopped-$SLURM_JOB_ID-XXXX")

# A task that saved and exited 75 leaves a mark and reports success, or srun would kill the others as they finish.
task='
  trap : USR1 TERM
  stopped=$1; shift
  bash "$@"; status=$?
  [ $status = 75 ] && touch "$stopped" && exit 0
  exit $status'
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c "$task" task "$stopped" "$recipe" --gpus None --save_ckpt --save_steps 16 "$@" &
step=$!

# A signal for the batch shell alone is passed on. SIGTERM comes from scancel or from
# pre-emption, where Slurm itself decides whether to requeue.
cancelled=false
trap 'scancel --signal=USR1 "$job"' USR1
trap 'cancelled=true' TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

if [ -e "$stopped" ]; then
  rm "$stopped"
  if [ $status = 0 ]; then
    $cancelled || scontrol requeue "$job"
    exit 75
  fi
fi
exit $status
