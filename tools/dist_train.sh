#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/launch.sh"
require_arguments 2 "CONFIG PROCESSES" "$@"
launch_torchrun "$2" train.py "$1" "${@:3}"
