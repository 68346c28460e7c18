"""`mmssod.train`: generating or loading a config, and training it in the caller's process."""

import gc
import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config

from mmssod.apis._process_state import preserve_process_state
from mmssod.apis.config_generation import generate_config
from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.data.files import PathLike
from mmssod.engine.detector import Detector
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import Interrupted, UserError
from mmssod.utils.containers import drop_none_values
from mmssod.utils.validation import validate_integer, validate_keys, validate_path

GENERATED_CONFIG_NAME = 'config.generated.py'
READER_OPTIONS = {'images', 'format', 'size_mismatch', 'exif'}


def _to_path_list(name: str, paths: Any) -> list[str]:
    paths = paths if isinstance(paths, list | tuple) else [paths]
    return [validate_path(name, path) for path in paths]


def _normalize_init_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the keyword arguments for `generate_config`, and convert paths to strings."""
    parameters = inspect.signature(generate_config).parameters.values()
    keyword_names = {
        parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY
    }
    validate_keys("mmssod.train's arguments", options, keyword_names - {'force'} | READER_OPTIONS)
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in drop_none_values(options).items()
    }


def _replace_sources(cfg: Config, sources: Mapping[str, list[str]]) -> None:
    for name, paths in sources.items():
        entries = [dict(path=os.path.abspath(path)) for path in paths]
        if name == 'unlabeled':
            cfg.data[name] = {f'photos{index + 1}': entry for index, entry in enumerate(entries)}
        else:
            cfg.data[name] = entries
    if 'labeled' in sources:
        cfg.data.pop('split', None)  # It would withhold most of the given labels.


def train_and_load(
    work_dir: PathLike,
    sources: Mapping[str, Any],
    config: PathLike | None,
    steps: int | None,
    options: Mapping[str, Any],
    baseline: bool,
    resume: bool,
    init_options: Mapping[str, Any],
) -> Detector:
    """Train, and return the best checkpoint's detector. See `mmssod.train` for the arguments.

    Args:
        sources: The values of `labeled`, `unlabeled` and `val`, by name.
    """
    run_directory = RunDirectory(os.path.abspath(validate_path('work_dir', work_dir)))
    paths: dict[str, Any] = {
        name: _to_path_list(name, value) for name, value in drop_none_values(sources).items()
    }
    init_options = _normalize_init_options(init_options)
    if steps is not None:
        validate_integer('steps', steps)
    if not resume and (run_directory.list_checkpoint_steps() or run_directory.has_results()):
        raise UserError(
            f'work_dir={str(work_dir)!r} already holds a run: open it with mmssod.load, continue '
            'it with resume=True, or choose another work_dir.'
        )
    if config is None and 'labeled' not in paths:
        if not (resume and run_directory.config_file.exists()):
            raise UserError('mmssod.train needs labeled or config: pass one of them.')
        config = run_directory.config_file
    if config is not None and init_options:
        raise UserError(
            f'{", ".join(init_options)} only applies to a generated config, not to {config}: omit '
            'one of them, or override config entries with options={KEY: VALUE}.'
        )
    problems = []
    with preserve_process_state():
        if config is None:
            config = run_directory.path / GENERATED_CONFIG_NAME
            data, *_ = generate_config(config, **paths, steps=steps, force=True, **init_options)
            problems = [problem for problem in data.problems if not problem.file]
            del data  # Training loads its own copy.
            cfg = load_config(config, options)
        else:
            schedule_overrides = drop_none_values({'train_cfg.max_iters': steps})
            cfg = load_config(os.fspath(config), {**schedule_overrides, **options})
            _replace_sources(cfg, paths)
        if baseline:
            convert_to_baseline(cfg)
        cfg.work_dir, cfg.resume = str(run_directory.path), bool(resume)
        try:
            train_detector(cfg, problems=problems)
        except Interrupted as error:
            message = f'The run is saved in {run_directory.path}: continue it with resume=True.'
            raise Interrupted(message, error.status) from None
        gc.collect()  # The runner has reference cycles, which hold the optimizer's tensors.
        torch.cuda.empty_cache()
        return Detector(run_directory.path)
