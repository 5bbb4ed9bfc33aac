#!/usr/bin/env bash
# Serves on the GPUs of one job:
#   MODEL=org/model sbatch gpulb.sbatch config.yaml
#SBATCH --job-name=gpulb
#SBATCH --output=gpulb-%j.log
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=8:00:00
# At the time limit Slurm signals every process, workers included. B: tells gpulb alone, in time to drain.
#SBATCH --signal=B:TERM@60
set -euo pipefail
config=${1:?name the config file}

# Other users share the node, so even its loopback address needs keys.
secret() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }
GPULB_API_KEY=${GPULB_API_KEY:-${API_KEY:-$(secret)}}
GPULB_ADMIN_TOKEN=${GPULB_ADMIN_TOKEN:-$(secret)}
export GPULB_API_KEY GPULB_ADMIN_TOKEN
# TEI takes API_KEY for a key of its own, so workers inherit it only if the config reads it.
if grep -qF "\${API_KEY" "$config"; then export API_KEY=$GPULB_API_KEY; else unset API_KEY; fi
keys=gpulb-$SLURM_JOB_ID.env
install -m 600 /dev/null "$keys"
printf 'export API_KEY=%q GPULB_ADMIN_TOKEN=%q\n' "$GPULB_API_KEY" "$GPULB_ADMIN_TOKEN" >"$keys"

# With exec, gpulb is the process that B: signals.
exec gpulb run -c "$config"
