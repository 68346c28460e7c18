"""A self-contained HTML report on training runs."""

from collections.abc import Sequence
from pathlib import Path

from mmssod.analysis.runs import open_runs
from mmssod.errors import UserError
from mmssod.utils.fileio import atomic_write

__all__ = ['write_report']


def write_report(
    run_directories: Sequence[str | Path], output: str | Path, data_root: str | Path | None = None
) -> str:
    """Write the report.

    Args:
        run_directories: the `--work-dir` of each run. Each is compared with the one before it
            of its kind, baseline or not.
        output: the HTML file to write.
        data_root: replaces each run's `data.root`, for data that has moved.

    Returns:
        The runs' summaries as plain text.
    """
    output = Path(output)
    if output.suffix.lower() not in ('.html', '.htm') or output.is_dir():
        raise UserError(f'--output must be an HTML file, such as report.html, not {output}.')
    if data_root is not None and not Path(data_root).is_dir():
        raise UserError(f'--data-root {data_root} is not a directory: pass the one with the data.')
    runs = open_runs(run_directories)
    output.parent.mkdir(parents=True, exist_ok=True)

    # Deferred so that invalid arguments fail before the slow import of MMDetection.
    from mmssod.report.artifacts import load_artifacts
    from mmssod.report.page import render_page
    from mmssod.report.summary import summarize_runs

    summaries = summarize_runs(load_artifacts(runs, data_root))
    with atomic_write(output) as file:
        file.write(render_page(summaries).encode(errors='replace'))
    return '\n\n'.join(map(str, summaries)).encode(errors='replace').decode()
