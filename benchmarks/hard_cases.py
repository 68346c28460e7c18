"""Train the default config of `mmssod init`, and its baseline, on datasets unlike its tuning data.

    python benchmarks/hard_cases.py --data-root data

  mostly_empty      cars; 20 labeled images, and six in seven unlabeled images contain none
  small_and_dense   birds, buses and dogs in mosaics of 9 small images; 6 labeled mosaics
  one_class         people; 20 labeled images

Finished runs are skipped and interrupted ones resume. Each trains with --amp on one thread, and is
evaluated at its final step.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.gain import rows, summary
from benchmarks.gain.cases import CASES, SPLIT_VERSION
from benchmarks.gain.jobs import Job
from benchmarks.gain.results import ResultTable, RowKey
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.config.overrides import parse_options
from mmssod.errors import UserError


def create_case_jobs(
    case: str, fold: int, voc_root: str, work_dir: Path, cfg_options: list[str]
) -> list[Job]:
    """Write the case's dataset and config, and return its baseline job and its recipe job."""
    data_directory = work_dir.resolve() / case / f'data{fold}'
    data_directory.mkdir(parents=True, exist_ok=True)
    config_path = data_directory / 'my.py'
    command = [sys.executable, '-m', 'mmssod', 'init', '--preset', 'cpu', '--force']
    command += CASES[case](voc_root, fold, data_directory).write_annotations(data_directory)
    subprocess.run([*command, '-o', str(config_path)], check=True, stdout=subprocess.DEVNULL)
    overrides = {'optim_wrapper.type': 'AmpOptimWrapper', 'data.split_version': SPLIT_VERSION}
    jobs = []
    for name in (rows.BASELINE, rows.RECIPE):
        cfg = load_config(config_path, {**overrides, **parse_options(cfg_options)})
        if name == rows.BASELINE:
            convert_to_baseline(cfg)
        rows.instrument_config(cfg, fold, track_pseudo_labels=False)
        job_dir = data_directory.parent / name / f'fold{fold}-{rows.compute_config_digest(cfg)}'
        jobs.append(Job(RowKey(case, ' '.join([name, *cfg_options]), fold), cfg, job_dir))
    return jobs


def main(argv: list[str] | None = None) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add('--data-root', type=Path, required=True, help='has voc07-320 (or VOCdevkit)')
    add('--cases', nargs='+', choices=CASES, default=list(CASES))
    add('--folds', nargs='+', type=int, default=[1])
    add('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE', help='overrides for every run')
    add('--jobs', type=int, default=2, help='concurrent single-threaded runs (default: 2)')
    add('--work-dir', type=Path, default=Path('work_dirs/hard_cases'))
    add('--csv', type=Path, default=Path(__file__).with_suffix('.csv'))
    args = parser.parse_args(argv)
    try:
        voc_root = rows.load_protocol('voc07', args.data_root)['data']['root']
        results = ResultTable(args.csv)
        job_pairs = [
            create_case_jobs(case, fold, voc_root, args.work_dir, args.cfg_options)
            for case, fold in product(args.cases, args.folds)
        ]

        def run_job_pair(jobs: list[Job]) -> None:
            for job in jobs:  # Sequentially, so that the second reuses the first's burn-in.
                if not job.is_finished(results):
                    job.run(results)

        with ThreadPoolExecutor(args.jobs) as executor:
            list(executor.map(run_job_pair, job_pairs))
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    print(summary.format_table(results.read_rows()))
    return 0


if __name__ == '__main__':
    sys.exit(main())
