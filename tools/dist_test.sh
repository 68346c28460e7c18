#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
require_arguments 3 "CONFIG CHECKPOINT PROCESSES" "$@"
launch_torchrun "$3" test.py "$1" "$2" "${@:4}"
