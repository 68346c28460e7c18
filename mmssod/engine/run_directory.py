"""A run's checkpoints, history and scores. No file stores its path, so it can be moved."""

import fcntl
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mmssod.errors import UserError, attach_filename
from mmssod.utils.fileio import PARTIAL_SUFFIX, atomic_write

CONFIG_FILE_NAME = 'config.dump.py'
EXPORTED_WEIGHTS_FILE = 'weights.pth'


class RunDirectory:
    """The file names in a `work_dir`, and access to its checkpoints and `history.jsonl`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / CONFIG_FILE_NAME
        self.metrics_file = self.path / 'metrics.json'
        self.history_file = self.path / 'history.jsonl'
        self.detections_file = self.path / 'detections.npz'
        self.split_file = self.path / 'split.json'
        self.screened_file = self.path / 'screened.txt'

    def is_training_run(self) -> bool:
        """Return whether a training run has started in this directory."""
        markers = (self.history_file, self.config_file)
        return any(file.exists() for file in markers) or bool(self.list_checkpoint_steps())

    def has_results(self) -> bool:
        """Return whether the directory holds scores, which a new run would delete."""
        return self.metrics_file.exists() or bool(self.read_history('val'))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock, which is released on exit and not inherited by workers."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / '.lock', 'w') as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(
                    f'Another run is using {self.path}: stop it, or choose another --work-dir.'
                ) from None
            except OSError as error:  # Some clusters mount file systems without lock support.
                reason = f'{self.path} cannot be locked ({error.strerror})'
                print(f'{reason}: make sure that no other run uses it.', file=sys.stderr)
            for partial_file in self.path.glob(f'iter_*.pth{PARTIAL_SUFFIX}'):
                partial_file.unlink()
            yield

    def get_checkpoint_path(self, step: int) -> Path:
        return self.path / f'iter_{step}.pth'

    def list_checkpoint_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        matches = (re.fullmatch(r'iter_([1-9]\d*)\.pth', f.name) for f in self.path.glob('iter_*'))
        return sorted(int(match[1]) for match in matches if match)

    def get_best_step(self) -> int | None:
        """Return the last checkpoint step with the best validation AP, or else the last one."""
        scores = {record['step']: record['AP'] or 0 for record in self.read_history('val')}
        return max(
            self.list_checkpoint_steps(),
            key=lambda step: (scores.get(step, -1), step),
            default=None,
        )

    def append_record(self, kind: str, step: int, **fields: Any) -> None:
        """Append a record to the history; `kind` is 'start', 'train', 'val' or 'warning'."""
        with (
            attach_filename(self.history_file),
            open(self.history_file, 'a', encoding='utf-8') as file,
        ):
            file.write(json.dumps({'kind': kind, 'step': step, **fields}) + '\n')

    def read_history(self, kind: str | None = None) -> list[dict[str, Any]]:
        records = []
        if self.history_file.exists():
            for line in self.history_file.read_bytes().splitlines():
                with suppress(ValueError):  # SIGKILL can truncate the last line.
                    records.append(json.loads(line))
        return [record for record in records if kind in (None, record['kind'])]

    def truncate_history(self, step: int) -> None:
        """Delete the records after `step` and the final results, before training from `step`."""
        kept_records = [record for record in self.read_history() if step and record['step'] <= step]
        with atomic_write(self.history_file) as file:
            file.writelines(json.dumps(record).encode() + b'\n' for record in kept_records)
        # These files indicate that the run has finished.
        self.metrics_file.unlink(missing_ok=True)
        self.detections_file.unlink(missing_ok=True)


def resolve_checkpoint_path(run: str | Path) -> Path:
    """Return `run` if it is a file, a run directory's best checkpoint, or an export's weights."""
    if not (run := Path(run).expanduser()).is_dir():
        return run
    run_directory = RunDirectory(run)
    if (step := run_directory.get_best_step()) is not None:
        return run_directory.get_checkpoint_path(step)
    if not (run / EXPORTED_WEIGHTS_FILE).is_file():
        raise UserError(f'{run} holds no iter_N.pth: give the --work-dir of a training run.')
    return run / EXPORTED_WEIGHTS_FILE
