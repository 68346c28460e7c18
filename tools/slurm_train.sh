#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
require_arguments 4 "PARTITION JOB_NAME CONFIG WORK_DIR" "$@"
launch_slurm "$1" "$2" train.py "$3" --work-dir "$4" "${@:5}"
