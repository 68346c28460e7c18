"""Time SoftTeacher training in MMDetection (`stock`) and mmssod (`ours`) on the same workload.

    python benchmarks/train_speed.py --data-root data/coco

Each implementation has its own process, and the two alternate. A step includes data loading, the
optimizer, the EMA update and the other hooks. The last output line is JSON.
"""

import argparse
import json
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.profiling import Timer, get_synchronized_time, read_memory_mb
from benchmarks.speed.operator_counter import count_operations
from benchmarks.speed.trainers import MMDetTrainer, MMSSODTrainer
from benchmarks.speed.workload import Workload, add_workload_arguments, create_workload
from mmssod.utils.memory import configure_malloc_pool, enable_memory_tuning

IMPLEMENTATIONS = ('stock', 'ours')
COMPILE_CONFIGS = {
    'inductor': {},
    'inductor-graphs': dict(mode='reduce-overhead'),
    'graphs': dict(backend='cudagraphs'),
    'eager': dict(backend='eager'),
}
PROFILED_STEP_COUNT = 5


def get_peak_memory_mb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return read_memory_mb('VmHWM')  # `ru_maxrss` would include the parent process's peak.


def write_profile(trainer: MMDetTrainer | MMSSODTrainer, path: Path) -> None:
    """Write the operators with the most host time, and on a GPU those with the most device time."""
    with torch.profiler.profile() as profile:
        for _ in range(PROFILED_STEP_COUNT):
            trainer.run_step()
        get_synchronized_time()
    events = profile.key_averages()
    keys = ['self_cpu_time_total', *['self_device_time_total'] * torch.cuda.is_available()]
    tables = [events.table(key, row_limit=45, max_name_column_width=100) for key in keys]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('\n'.join([f'Totals of {PROFILED_STEP_COUNT} steps', *tables]))


def run_worker(name: str, workload: Workload, args: argparse.Namespace, pipe: Connection) -> None:
    """Time each step count received on `pipe`. On receiving 0, send the statistics and return."""
    if name == 'ours' or args.tune_stock:
        enable_memory_tuning()  # As `mmssod train` does.
    multiprocessing.set_start_method('fork', force=True)  # For the data loader workers.
    idle_megabytes = get_peak_memory_mb()  # On a CPU, the imported libraries.
    trainer = (
        MMSSODTrainer(workload, COMPILE_CONFIGS.get(args.compile), args.triton)
        if name == 'ours'
        else MMDetTrainer(workload)
    )
    if args.tune_stock and not torch.cuda.is_available():
        configure_malloc_pool()
    with Timer(get_synchronized_time) as warm_up_timer:
        for _ in range(args.warm_up):
            trainer.run_step()
    print(f'{name}: warm-up took {warm_up_timer.total_seconds:.1f} s', flush=True)
    trainer.pop_totals()
    pipe.send(None)  # Signals that the warm-up has finished.
    while step_count := pipe.recv():
        with Timer(time.process_time if args.cpu_time else get_synchronized_time) as timer:
            for _ in range(step_count):
                trainer.run_step()
        pipe.send(timer.total_seconds)
    result: dict[str, Any] = trainer.pop_totals()
    result['peak_megabytes'] = get_peak_memory_mb()
    result['above_idle_megabytes'] = result['peak_megabytes'] - idle_megabytes
    if args.profile:
        write_profile(trainer, args.profile / f'profile_{name}.txt')
    if name == 'stock' or not args.compile:  # The counter would disable the compiled code.
        # FLOPs are omitted, because one step's image size is random. `optimizations` reports them.
        if name == 'ours':  # A step reads its predecessor's status, unless that was read already.
            count_operations(trainer.run_step)
        counts = count_operations(trainer.run_step)
        result['operator_calls'] = counts['operator_calls']
        result['synchronizations'] = counts['synchronizations']
        print(f'{name} host synchronizations: {counts["sync_counts"]}', flush=True)
    pipe.send(result)
    trainer.close()


def compare_trainers(workload: Workload, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each implementation's statistics, with time, boxes and pixels averaged per step."""
    context, pipes, processes = multiprocessing.get_context('spawn'), {}, {}
    for name in [args.only] if args.only else IMPLEMENTATIONS:
        pipes[name], child_pipe = context.Pipe()
        worker_args = (name, workload, args, child_pipe)
        processes[name] = context.Process(target=run_worker, args=worker_args)
        processes[name].start()
        child_pipe.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds = dict.fromkeys(pipes, 0.0)
    for round_number in range(1, args.rounds + 1):
        for name, pipe in pipes.items():
            pipe.send(args.steps)
            seconds[name] += pipe.recv()
        step_count = round_number * args.steps
        means = ', '.join(f'{name} {total / step_count:.3f} s' for name, total in seconds.items())
        print(f'round {round_number}/{args.rounds}, mean step time: {means}', flush=True)
    results = {}
    for name, pipe in pipes.items():
        pipe.send(0)
        results[name] = result = {'seconds': seconds[name], **pipe.recv()}
        for key in ('seconds', 'pseudo_boxes', 'megapixels'):
            result[key] /= args.rounds * args.steps
        processes[name].join()
    return results


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_workload_arguments(parser)
    parser.add_argument('--rounds', type=int, default=4 if has_gpu else 8)
    parser.add_argument('--steps', type=int, default=40 if has_gpu else 4, help='steps per round')
    parser.add_argument('--warm-up', type=int, default=60 if has_gpu else 1, help='untimed steps')
    parser.add_argument(
        '--tune-stock', action='store_true', help="apply mmssod's allocator settings to MMDetection"
    )
    parser.add_argument('--compile', choices=COMPILE_CONFIGS, help="compile mmssod's backbone")
    parser.add_argument('--triton', action='store_true', help='set model.triton_kernels')
    parser.add_argument('--only', choices=IMPLEMENTATIONS, help='run one implementation')
    parser.add_argument('--profile', type=Path, metavar='DIR', help='write profiler summaries')
    parser.add_argument('--cpu-time', action='store_true', help='for one thread of a busy machine')
    args = parser.parse_args()
    if args.amp and not has_gpu:
        parser.error("--amp requires a GPU, because MMDetection's mixed precision does")
    with create_workload(args) as workload:
        workload.calibrate_thresholds()
        results = compare_trainers(workload, args)
    ratios = {}
    if not args.only:
        mmdet_result, mmssod_result = results['stock'], results['ours']
        ratios['speedup'] = mmdet_result['seconds'] / mmssod_result['seconds']
        ratios['memory_ratio'] = mmssod_result['peak_megabytes'] / mmdet_result['peak_megabytes']
        ratios['above_idle_ratio'] = (
            mmssod_result['above_idle_megabytes'] / mmdet_result['above_idle_megabytes']
        )
    summary = {
        **ratios,
        'pseudo_boxes_per_image': {name: results[name].pop('pseudo_boxes') for name in results},
        **results,
        'steps': args.rounds * args.steps,
        'device': torch.cuda.get_device_name()
        if has_gpu
        else f'{torch.get_num_threads()} CPU threads',
        'precision': 'bfloat16' if args.amp else 'float32',
        'compile': args.compile,
        'triton': args.triton,
    }
    rounded_summary = json.loads(
        json.dumps(summary), parse_float=lambda text: round(float(text), 3)
    )
    print(json.dumps(rounded_summary))


if __name__ == '__main__':
    main()
