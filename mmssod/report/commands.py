"""The shell commands that the report prints."""

import os
import shlex

from mmssod.analysis.runs import Run
from mmssod.engine.custom_imports import get_custom_module_names
from mmssod.engine.run_directory import CONFIG_FILE_NAME
from mmssod.report.artifacts import RunArtifacts


def _find_import_directories(run: Run) -> list[str]:
    """Return the directories that contain the run's `custom_imports`, without importing them.

    A run that was moved, or recorded none, is searched from its parent directories.
    """
    if run.start.get('import_directories') == []:  # The modules are installed.
        return []
    candidates = [path for start in run.starts for path in start.get('import_directories', ())]
    candidates += [*map(str, run.path.resolve().parents), os.getcwd()]
    directories = []
    for name in get_custom_module_names(run.config):
        stem = name.replace('.', os.sep)
        directories += [
            directory
            for directory in candidates
            if any(
                os.path.isfile(f'{directory}/{stem}{suffix}') for suffix in ('.py', '/__init__.py')
            )
        ][:1]
    return list(dict.fromkeys(directories))


def format_train_command(artifacts: RunArtifacts, baseline: bool) -> str:
    """Return the command that trains the run's matched baseline, or else resumes the run."""
    directory = artifacts.run.path
    if directory.name in ('', '..') or str(directory).startswith('-'):
        directory = directory.resolve()
    arguments = ['mmssod', 'train', str(directory / CONFIG_FILE_NAME)]
    if baseline:
        work_dir = directory.with_name(f'{directory.name}_baseline')
        while work_dir.exists():
            work_dir = work_dir.with_name(f'{work_dir.name}_new')
        arguments += ['--baseline', '--work-dir', str(work_dir)]
    else:
        arguments += ['--resume', '--work-dir', str(directory)]
    if artifacts.data_root is not None:
        arguments += ['--data-root', str(artifacts.data_root)]
    if baseline and isinstance(artifacts.run.config.get('resume'), str):
        arguments += ['--cfg-options', 'resume=False']  # The dump names the resumed checkpoint.
    if not (import_directories := _find_import_directories(artifacts.run)):
        return shlex.join(arguments)
    # The modules are beside the original config, and not beside its copy in the run directory.
    python_path = shlex.quote(os.pathsep.join(import_directories))
    return f'PYTHONPATH={python_path}${{PYTHONPATH:+:$PYTHONPATH}} {shlex.join(arguments)}'
