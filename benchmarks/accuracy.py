"""Measure the AP gain from unlabeled images, against baselines with the same detector and folds.

    python benchmarks/accuracy.py --data-root data
    python benchmarks/accuracy.py --data-root data --tune --datasets voc07 --rows mixpl \\
        --cfg-options model.terms.mix.weight=1

Finished rows are skipped and interrupted ones resume. Each row trains with --amp and is evaluated
at its final step. The output ends with a table of means over the folds, in which a gain is
relative to the same fold's --against row.

A row is a config file; a method of configs/small, with the optimizer, schedule, burn-in and labeled
view of the recipe, `recommended`; or one of three baselines:
  supervised   the recipe on the labeled images only
  all_labels   the same with every training image labeled, for the recipe's training time
  stock        MMDetection's SoftTeacher with the recipe's optimizer, burn-in and training time

A row's name may have these suffixes, in this order:
  +START       another pretrained model: `detr`, or a value of `mmssod init --backbone`
  @STEPS       the schedule rescaled to this many steps
  :ROW         no burn-in, and that row's final model as the external labeler
For example, recommended:supervised+convnext-tiny@800 distills ConvNeXt into the small detector.

A run's history.jsonl has its validation metrics ('val'), their training times ('clock'), and the
pseudo boxes' precision, recall and box error ('pseudo_labels').
"""

import argparse
import sys
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from itertools import product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tqdm import tqdm

from benchmarks.gain import rows, summary
from benchmarks.gain.jobs import Job
from benchmarks.gain.results import ResultTable, RowKey
from mmssod.config.overrides import parse_options
from mmssod.errors import UserError
from mmssod.utils.validation import validate_number
from mmssod.visualization.figures import prepare_output_path

PUBLISHED_CSV = Path(__file__).with_suffix('.csv')
FIRST_TUNING_FOLD = 101


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add('--data-root', type=Path, required=True, help='has voc07-320 (or VOCdevkit), neu-det, bccd')
    add('--datasets', nargs='+', choices=rows.DATASETS, default=list(rows.DATASETS))
    add('--rows', nargs='+', default=rows.BUILTIN_ROWS, help='default: %(default)s')
    add('--folds', nargs='+', type=int, help='default: 1 2 3, or 101 102 103 with --tune')
    add('--tune', action='store_true', help='use separate folds and validation images for tuning')
    add(
        '--against',
        choices=(rows.BASELINE, rows.RECIPE),
        default=rows.BASELINE,
        help='reference row for the gains (default: %(default)s)',
    )
    add('--supervised-steps', type=int, help="steps of the supervised row (default: the recipe's)")
    add('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE', help='overrides for every row')
    add('--jobs', type=int, default=2, help='concurrent single-threaded runs (default: 2)')
    add('--work-dir', type=Path, default=Path('work_dirs/accuracy'))
    add('--csv', type=Path, help='default: benchmarks/accuracy.csv, or WORK_DIR/tuning.csv')
    add('--plot', metavar='FILE', help='plot AP against training time from the runs in WORK_DIR')
    return parser.parse_args(argv)


def resolve_args(args: argparse.Namespace) -> None:
    """Set the defaults that depend on --tune, and keep tuning runs out of `PUBLISHED_CSV`."""
    validate_number('--jobs', args.jobs, 1)
    args.plot = args.plot and prepare_output_path(args.plot)
    first_fold = FIRST_TUNING_FOLD if args.tune else 1
    args.folds = list(dict.fromkeys(args.folds or range(first_fold, first_fold + 3)))
    if any((fold >= FIRST_TUNING_FOLD) != args.tune for fold in args.folds):
        raise UserError(
            f'--folds must be at least {FIRST_TUNING_FOLD} with --tune and lower without it, but '
            f'got {args.folds}.'
        )
    args.csv = args.csv or (args.work_dir / 'tuning.csv' if args.tune else PUBLISHED_CSV)
    if args.csv.resolve() == PUBLISHED_CSV.resolve() and (args.tune or args.cfg_options):
        raise UserError(
            f'{PUBLISHED_CSV.name} is reserved for runs without --tune or --cfg-options. Pass '
            'another --csv.'
        )
    for option in args.cfg_options:
        if option.startswith(('data', 'val_evaluator')):
            raise UserError(
                f"--cfg-options cannot override the evaluation protocol, but got '{option}'. Edit "
                'configs/_base_/datasets instead.'
            )


def create_jobs(args: argparse.Namespace) -> list[Job]:
    """Return the jobs in run order: the baseline, the recipe, then the rows that may need them."""
    teachers = set(filter(None, map(rows.get_teacher_row, args.rows)))
    methods = {*args.rows, *teachers}
    if methods.intersection(rows.TIME_LIMITED_ROWS):
        methods.add(rows.RECIPE)
    run_order = sorted(
        methods,
        key=lambda name: (name != rows.BASELINE, name != rows.RECIPE, name not in teachers, name),
    )
    options, protocols = parse_options(args.cfg_options), {}
    for dataset in args.datasets:
        protocols[dataset] = rows.load_protocol(dataset, args.data_root)
        if args.tune:
            annotation_path = args.work_dir / dataset / 'tuning.json'
            protocols[dataset] = rows.make_tuning_protocol(protocols[dataset], annotation_path)

    jobs: dict[RowKey, Job] = {}
    for method, dataset, fold in product(run_order, protocols, args.folds):
        overrides = list(args.cfg_options)
        cfg = rows.make_row_config(method, protocols[dataset], fold, options)
        if method == rows.BASELINE and args.supervised_steps:
            cfg.train_cfg.max_iters = args.supervised_steps
            if args.tune:
                overrides.append(f'train_cfg.max_iters={args.supervised_steps}')
        name, digest, time_limit_key = (
            rows.get_row_name(method),
            rows.compute_config_digest(cfg),
            None,
        )
        if method in rows.TIME_LIMITED_ROWS:
            time_limit_key = RowKey(dataset, ' '.join([rows.RECIPE, *overrides]), fold)
            digest += '-' + rows.compute_config_digest(jobs[time_limit_key].cfg)
        teacher = None
        if teacher_row := rows.get_teacher_row(method):
            teacher_name = ' '.join([rows.get_row_name(teacher_row), *overrides])
            teacher = jobs[RowKey(dataset, teacher_name, fold)]
            digest += '-' + rows.compute_config_digest(teacher.cfg)
        key = RowKey(dataset, ' '.join([name, *overrides]), fold)
        if key in jobs:
            raise UserError(f"--rows has two rows named '{name}'. Rename one of the config files.")
        work_dir = args.work_dir / dataset / name / f'fold{fold}-{digest}'
        jobs[key] = Job(key, cfg, work_dir, time_limit_key, teacher)
    return list(jobs.values())


def run_jobs(jobs: list[Job], results: ResultTable, max_workers: int) -> int:
    """Run all jobs, continuing after failures, and return the number that failed."""
    futures: dict[RowKey, Future] = {}

    def run_job(job: Job) -> None:
        if job.time_limit_key in futures and futures[job.time_limit_key].exception():
            raise UserError(f"its time limit comes from the row '{rows.RECIPE}', which failed")
        if job.teacher and job.teacher.key in futures:
            wait([futures[job.teacher.key]])
        job.run(results)

    executor, failure_count = ThreadPoolExecutor(max_workers), 0
    try:
        for job in jobs:
            futures[job.key] = executor.submit(run_job, job)
        keys = {future: key for key, future in futures.items()}
        for future in tqdm(as_completed(keys), total=len(keys), unit=' rows', disable=None):
            try:
                future.result()
                tqdm.write(','.join(results.read_rows()[keys[future]].values()))
            except UserError as error:
                failure_count += 1
                tqdm.write(f'{tuple(keys[future])} failed: {error}.', file=sys.stderr)
    finally:
        # SIGINT also reaches the training processes, which save a checkpoint and exit.
        executor.shutdown(cancel_futures=True)
    return failure_count


def select_rows(
    results: ResultTable, jobs: list[Job], reference: str
) -> dict[RowKey, dict[str, Any]]:
    """Return the results of the jobs' methods and of `reference`, with any config overrides."""
    splits = {(job.key.dataset, job.key.fold) for job in jobs}
    names = {reference, *(job.key.method.split()[0] for job in jobs)}
    return {
        key: row
        for key, row in results.read_rows().items()
        if (key.dataset, key.fold) in splits and key.method.split()[0] in names
    }


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    try:
        resolve_args(args)
        results, jobs = ResultTable(args.csv), create_jobs(args)
        pending = [job for job in jobs if not job.is_finished(results)]
        print(f'{len(jobs) - len(pending)} of {len(jobs)} rows are in {args.csv}.', file=sys.stderr)
        failure_count = run_jobs(pending, results, args.jobs)
        print(summary.format_table(select_rows(results, jobs, args.against), args.against))
        if args.plot:
            summary.plot_ap_curves(jobs, args.plot)
        return 1 if failure_count else 0
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print('Interrupted. Run the same command to resume.', file=sys.stderr)
        return 130


if __name__ == '__main__':
    sys.exit(main())
