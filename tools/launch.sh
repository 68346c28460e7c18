# Functions that launch a tool on several processes. Sourced by the dist_* and slurm_* scripts.
tools_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH="$(dirname "$tools_directory")${PYTHONPATH:+:$PYTHONPATH}"
# DDP logs a warning from C++ after burn-in, when no parameter is unused any more.
export TORCH_CPP_LOG_LEVEL=${TORCH_CPP_LOG_LEVEL:-ERROR}

# require_arguments COUNT USAGE ARGUMENTS...
require_arguments() {
    if (($# - 2 < $1)); then
        echo "usage: $0 $2 [OPTIONS]" >&2
        exit 2
    fi
}

# launch_torchrun PROCESSES TOOL ARGUMENTS...
launch_torchrun() {
    if [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
        echo "$0: the number of processes must be a positive integer, not '$1'" >&2
        exit 2
    fi
    # A single node without PORT uses a free port, so that concurrent runs do not conflict.
    local rendezvous_args=(--standalone --local-addr=127.0.0.1)
    if [[ ${NNODES:-1} != 1 || -n ${PORT:-} ]]; then
        rendezvous_args=(--nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}"
                         --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}")
    fi
    exec "${PYTHON:-python}" -m mmssod.cli._torchrun "${rendezvous_args[@]}" --nproc-per-node="$1" \
        "$tools_directory/$2" "${@:3}" --launcher pytorch
}

# launch_slurm PARTITION JOB_NAME TOOL ARGUMENTS...
launch_slurm() {
    local gpus=${GPUS:-8}
    local per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
    if [[ -n ${PORT:-} ]]; then
        export MASTER_PORT=$PORT
    fi
    # SRUN_ARGS and PY_ARGS are unquoted to allow word splitting.
    exec srun --partition="$1" --job-name="$2" --gres="gpu:$per_node" --ntasks="$gpus" \
        --ntasks-per-node="$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" \
        --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
        "${PYTHON:-python}" -u "$tools_directory/$3" "${@:4}" ${PY_ARGS:-} --launcher slurm
}
