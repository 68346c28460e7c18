"""The configs of the accuracy benchmark: one per result row, dataset and fold."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from benchmarks import REPOSITORY_ROOT
from benchmarks.gain.starts import apply_variant
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.data.load import load_data
from mmssod.data.split_files import format_coco_json, get_common_directory
from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values
from mmssod.utils.fileio import atomic_write
from mmssod.utils.validation import format_suggestion

CONFIG_DIRECTORY = REPOSITORY_ROOT / 'configs'
# Each dataset's protocol config, and its accepted directory names under the data root.
DATASETS = {
    'voc07': ('voc07-small.py', ('voc07-320', 'VOCdevkit')),
    'neu-det': ('neu-det.py', ('neu-det', 'NEU-DET')),
    'bccd': ('bccd.py', ('bccd', 'BCCD')),
}
RECIPE = 'recommended'  # The baselines use this row's training settings.
BASELINE = 'supervised'
METHODS = (
    *(RECIPE, 'refined', 'soft_teacher', 'unbiased_teacher', 'ma_gcp', 'ocl_rupl', 'combined'),
    *('self_thresholds', 'mixpl'),
)
# These rows train for the recipe's training time instead of a fixed number of steps.
TIME_LIMITED_ROWS = ('all_labels', 'stock')
BUILTIN_ROWS = (BASELINE, *METHODS, *TIME_LIMITED_ROWS)
BASE_METHODS = {BASELINE: RECIPE, 'all_labels': RECIPE, 'stock': 'soft_teacher'}
METHOD_OPTION_PREFIXES = ('model.filters', 'model.terms', 'views.weak', 'views.strong')
PLUGIN_MODULES = ('burn_in', 'clock', 'pseudo_quality', 'stock')
# METHOD[+START][@STEPS][:TEACHER_ROW]; see benchmarks/accuracy.py.
ROW_PATTERN = re.compile(r'(.+\.py|.*?)(?:\+([^@:]+))?(?:@([1-9]\d*))?(?::(.+))?')
MAX_STEPS_FACTOR = 20
# A quarter of the remaining 80% is as many images as the reported validation set has.
TUNING_VAL_FRACTION = 0.25


def _get_config_path(method: str) -> Path:
    return Path(method) if method.endswith('.py') else CONFIG_DIRECTORY / 'small' / f'{method}.py'


def get_row_name(row: str) -> str:
    return Path(row).stem if row.endswith('.py') else row


def get_teacher_row(row: str) -> str | None:
    return ROW_PATTERN.fullmatch(row)[4]


def load_protocol(dataset: str, data_root: Path) -> dict[str, Any]:
    """Return the `data` and `val_evaluator` config sections of `dataset`."""
    file_name, directory_names = DATASETS[dataset]
    protocol = Config.fromfile(CONFIG_DIRECTORY / '_base_/datasets' / file_name).to_dict()
    root = next((data_root / name for name in directory_names if (data_root / name).is_dir()), None)
    if root is None:
        raise UserError(
            f'--data-root {data_root} has no directory {" or ".join(directory_names)}. Correct '
            f'--data-root, or omit {dataset} from --datasets.'
        )
    protocol['data']['root'] = str(root.resolve())
    return protocol


def make_tuning_protocol(protocol: Mapping[str, Any], annotation_path: Path) -> dict[str, Any]:
    """Split the training images of `protocol` again, so that tuning never uses its validation set.

    The training images' annotations are written to `annotation_path`.
    """
    pool = load_data({**protocol['data'], 'split': None}, ['labeled']).labeled
    image_directory = get_common_directory(pool)
    annotation_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(annotation_path) as file:
        file.write(format_coco_json(pool, image_directory, labeled=True).encode())
    labeled = dict(path=str(annotation_path.resolve()), images=image_directory)
    hold_out = dict(share=TUNING_VAL_FRACTION, seed=1)
    return {**protocol, 'data': {**protocol['data'], 'labeled': labeled, 'hold_out': hold_out}}


def _get_recipe_overrides() -> dict[str, Any]:
    """Return the recipe's settings that all built-in rows use, so that they share one baseline."""
    recipe = load_config(_get_config_path(RECIPE))
    return {
        **{key: recipe[key] for key in ('optim_wrapper', 'train_cfg', 'default_hooks')},
        'model.burn_in': recipe.model.burn_in,
        'views.labeled': recipe.views.labeled,
    }


def make_row_config(
    row: str, protocol: Mapping[str, Any], fold: int, options: Mapping[str, Any]
) -> Config:
    """Return the training config of one row.

    Args:
        row: a match of `ROW_PATTERN`, whose method is in `BUILTIN_ROWS` or a config file.
        protocol: the result of `load_protocol` or `make_tuning_protocol`.
        fold: selects the labeled images and is the random seed.
        options: config overrides by dotted key.
    """
    method, start, steps, teacher_row = ROW_PATTERN.fullmatch(row).groups()
    if method not in BUILTIN_ROWS and not method.endswith('.py'):
        raise UserError(
            f"--rows has the unknown name '{method}'. {format_suggestion(method, BUILTIN_ROWS)} "
            "For any other row, such as an ablation, pass its config file's path."
        )
    overrides = _get_recipe_overrides() if method in BUILTIN_ROWS else {}
    overrides['optim_wrapper.type'] = 'AmpOptimWrapper'
    if method == 'stock':
        # Overrides of the recipe's filters, terms and views do not apply to MMDetection's model.
        options = {
            key: value
            for key, value in options.items()
            if not key.startswith(METHOD_OPTION_PREFIXES)
        }
    cfg = load_config(_get_config_path(BASE_METHODS.get(method, method)), {**overrides, **options})
    cfg.data, cfg.val_evaluator = {**protocol['data'], 'fold': fold}, protocol['val_evaluator']
    if start or steps:
        cfg = apply_variant(cfg, start, steps)
        cfg.merge_from_dict(dict(options))
    if teacher_row:
        cfg.model.burn_in = 0
    if method == 'stock':
        cfg.model.type = 'StockSoftTeacher'
    elif method in BASE_METHODS:
        convert_to_baseline(cfg)
    if method == 'all_labels':
        cfg.data.split = None
    if method in TIME_LIMITED_ROWS:
        for scheduler in cfg.param_scheduler:
            if scheduler['type'] != 'LinearLR' or 'end' not in scheduler:
                raise UserError(
                    f"The row '{method}' has a time limit, so param_scheduler must contain only "
                    f'LinearLR warm-ups with an `end`, but it has {scheduler}. Omit the row, or '
                    'use a constant learning rate.'
                )
        cfg.train_cfg.max_iters *= MAX_STEPS_FACTOR
    has_filters = bool(drop_none_values(cfg.model.get('filters')))
    instrument_config(cfg, fold, track_pseudo_labels=has_filters and method != 'stock')
    return cfg


def instrument_config(cfg: Config, fold: int, track_pseudo_labels: bool) -> None:
    """Add the benchmark's seed, checkpoint policy, imports and hooks to `cfg` in place."""
    cfg.randomness.seed = fold
    cfg.default_hooks.checkpoint.max_keep_ckpts = 1
    cfg.val_cfg.models = None  # Validate only the reported model.
    modules = [f'benchmarks.gain.{name}' for name in PLUGIN_MODULES]
    imports = cfg.get('custom_imports', {}).get('imports', [])
    modules += [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=modules)
    cfg.custom_hooks = list(cfg.get('custom_hooks') or [])
    if track_pseudo_labels:
        cfg.custom_hooks.append(dict(type='PseudoLabelQuality'))


def compute_config_digest(cfg: Config) -> str:
    """Return a short hash of `cfg` that ignores `data.root` and `data.split_version`.

    The benchmarks always use split version 1, as did the runs whose configs lack that key.
    """
    settings = {**cfg.to_dict(), 'data': {**cfg.data.to_dict(), 'root': None}}
    settings['data'].pop('split_version', None)
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
