"""The training job of one row on one fold, run in a single-threaded subprocess."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config
from mmengine.fileio import load

from benchmarks import REPOSITORY_ROOT
from benchmarks.gain.burn_in import extract_burn_in_config
from benchmarks.gain.results import ResultTable, RowKey
from benchmarks.gain.rows import compute_config_digest
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError


def get_git_revision() -> str:
    command = ['git', 'describe', '--always', '--dirty', '--exclude=*']
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    return result.stdout.strip() or 'unknown'


@dataclass
class Job:
    key: RowKey
    cfg: Config
    work_dir: Path  # Named by fold and config digest, so a changed config starts a new run.
    time_limit_key: RowKey | None = None  # The row whose training time is this job's limit.
    teacher: 'Job | None' = None  # The job whose last checkpoint is the external labeler.

    def is_finished(self, results: ResultTable) -> bool:
        """Return whether `results` has this row, unless the local run is of another config."""
        has_local_run = any(self.work_dir.parent.glob(f'fold{self.key.fold}-*'))
        is_current = RunDirectory(self.work_dir).metrics_file.exists() or not has_local_run
        return self.key in results.read_rows() and is_current

    def run(self, results: ResultTable) -> None:
        """Train or resume the run if it is incomplete, and write its row to `results`."""
        run, revision = RunDirectory(self.work_dir), get_git_revision()
        if not run.metrics_file.exists():
            limit_key = self.time_limit_key
            self._train(float(results.read_rows()[limit_key]['seconds']) if limit_key else None)
        metrics = load(run.metrics_file)
        results.write_row(
            self.key,
            steps=metrics['step'],
            seconds=round(run.read_history('clock')[-1]['seconds'], 1),
            AP=round(metrics['AP'], 4),
            AP50=round(metrics['AP50'], 4),
            commit=revision,
        )

    def _train(self, time_limit: float | None) -> None:
        self.work_dir.mkdir(parents=True, exist_ok=True)
        if self.teacher:
            run = RunDirectory(self.teacher.work_dir.resolve())
            if not run.metrics_file.exists():
                raise UserError(f'its teacher has no finished run in {run.path}')
            # The best checkpoint would be selected by the validation images.
            last_checkpoint = run.get_checkpoint_path(run.list_checkpoint_steps()[-1])
            self.cfg.model.pseudo_labeler = dict(checkpoint=str(last_checkpoint))
        if burn_in_cfg := extract_burn_in_config(self.cfg):
            file_name = f'burn-in-{compute_config_digest(burn_in_cfg)}.pth'
            burn_in_path = self.work_dir.parents[1].resolve() / file_name
            self.cfg.custom_hooks.append(dict(type='SharedBurnIn', file=str(burn_in_path)))
        self.cfg.custom_hooks.append(dict(type='TrainingClock', limit=time_limit))
        self.cfg.dump(config_path := self.work_dir / 'row.py')
        paths = filter(None, [str(REPOSITORY_ROOT), os.environ.get('PYTHONPATH')])
        environment = {**os.environ, 'OMP_NUM_THREADS': '1', 'PYTHONPATH': os.pathsep.join(paths)}
        command = [sys.executable, '-m', 'mmssod', 'train', str(config_path)]
        command += ['--work-dir', str(self.work_dir), '--resume']
        with open(log_path := self.work_dir / 'output.txt', 'a') as log_file:
            result = subprocess.run(command, env=environment, stdout=log_file, stderr=log_file)
        if result.returncode:
            raise UserError(f'training exited with status {result.returncode}; see {log_path}')
