#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
require_arguments 4 "PARTITION JOB_NAME CONFIG CHECKPOINT" "$@"
launch_slurm "$1" "$2" test.py "${@:3}"
