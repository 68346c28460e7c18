"""The `model` and `data` sections that inference needs, from a config file or a checkpoint."""

import ast
import os
import sys
from typing import Any

from mmengine import Config, ConfigDict

from mmssod.config.load import load_config
from mmssod.config.sanitization import sanitize_config
from mmssod.data.files import PathLike
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import get_checkpoint_config
from mmssod.errors import UserError


def load_inference_config(path: PathLike) -> Any:
    """Load an mmssod config, or convert the inference sections of an MMDetection config."""
    search_paths = sys.path.copy()  # `load_config` adds the directory of `path`.
    try:
        return load_config(os.fspath(path))
    except UserError as error:
        try:
            sections = _get_mmdetection_sections(Config.fromfile(os.path.expanduser(path)))
        except Exception:  # Neither config format applies: report the first error.
            raise error from None
    finally:
        sys.path[:] = search_paths
    return _convert_mmdetection_config(*sections, path)


def read_embedded_config(checkpoint: Checkpoint) -> Any:
    """Return the sanitized config of a training checkpoint or an export, executing no code."""
    if not checkpoint.is_native:
        try:
            statements: Any = ast.parse(checkpoint.meta['cfg']).body
            cfg = {
                ast.unparse(statement.targets[0]): _evaluate_literal(statement.value)
                for statement in statements
                if isinstance(statement, ast.Assign)
                and ast.unparse(statement.targets[0]) in ('model', 'test_dataloader')
            }
            model, dataset = _get_mmdetection_sections(ConfigDict(cfg))
        except (KeyError, AttributeError, TypeError, ValueError, SyntaxError):
            pass  # `get_checkpoint_config` asks for a config file.
        else:
            cfg = _convert_mmdetection_config(model, dataset, checkpoint.path).to_dict()
            return ConfigDict(sanitize_config(cfg, checkpoint.path))
    return get_checkpoint_config(checkpoint)


def _evaluate_literal(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, but also accept `dict(key=value)` and `float('inf')`."""
    match node:
        case ast.Call(ast.Name('dict'), [], keywords):
            return {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}
        case ast.Call(ast.Name('float'), [ast.Constant(str(text))], []):
            return float(text)
        case ast.List(items):
            return list(map(_evaluate_literal, items))
        case ast.Tuple(items):
            return tuple(map(_evaluate_literal, items))
    return ast.literal_eval(node)


def _get_mmdetection_sections(cfg: Any) -> tuple[Any, Any]:
    return ConfigDict(cfg.model), cfg.test_dataloader.dataset


def _convert_mmdetection_config(model: Any, dataset: Any, path: PathLike) -> ConfigDict:
    resizes = [
        transform for transform in dataset.get('pipeline', ()) if 'Resize' in str(transform['type'])
    ]
    if len(resizes) != 1 or not (resizes[0].get('keep_ratio') and resizes[0].get('scale')):
        raise UserError(
            f"{path}'s test pipeline must resize once, with a scale and keep_ratio=True: change "
            "it, or use MMDetection's own inference."
        )
    semi_test_cfg = {'predict_on': model.get('semi_test_cfg', {}).get('predict_on', 'teacher')}
    detector = model.get('detector', model)
    return ConfigDict(
        model=dict(type='TeacherStudent', detector=detector, semi_test_cfg=semi_test_cfg),
        data=dict(scale=resizes[0].scale, classes=dataset.get('metainfo', {}).get('classes')),
    )
