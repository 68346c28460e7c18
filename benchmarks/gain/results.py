"""The CSV file of finished runs."""

import csv
import io
import threading
from pathlib import Path
from typing import Any, NamedTuple

from mmssod.utils.fileio import atomic_write

COLUMNS = ('dataset', 'method', 'fold', 'steps', 'seconds', 'AP', 'AP50', 'commit')


class RowKey(NamedTuple):
    dataset: str
    method: str  # The row name, followed by any config overrides.
    fold: int


class ResultTable:
    """Thread-safe access to the CSV file at `path`, which has one row per `RowKey`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    def read_rows(self) -> dict[RowKey, dict[str, Any]]:
        text = self.path.read_text(encoding='utf-8-sig') if self.path.exists() else ''
        rows = csv.DictReader(io.StringIO(text))
        return {RowKey(row['dataset'], row['method'], int(row['fold'])): row for row in rows}

    def write_row(self, key: RowKey, **values: Any) -> None:
        """Insert or replace the row `key`, and rewrite the file atomically in sorted order."""
        with self._lock:
            rows = {**self.read_rows(), key: {**key._asdict(), **values}}
            writer = csv.DictWriter(buffer := io.StringIO(), COLUMNS, lineterminator='\n')
            writer.writeheader()
            writer.writerows(rows[row_key] for row_key in sorted(rows))
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path) as file:
                file.write(buffer.getvalue().encode())
