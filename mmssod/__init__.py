"""Semi-supervised object detection on MMDetection.

Importing this package is fast: PyTorch is imported only by the subpackages that need it.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from mmssod.version import __version__

if TYPE_CHECKING:
    from mmssod.apis.model import Model

__all__ = ['__version__', 'load', 'train']

type _Path = str | PathLike[str]


def load(
    run: _Path,
    config: _Path | None = None,
    model: str | None = None,
    device: str | None = None,
    refine: bool = False,
    *,
    tile: bool | int | None = None,
    masks: bool = False,
) -> 'Model':
    """Load a trained detector.

    Args:
        run: A run directory, for its best checkpoint; a checkpoint; an export directory; or an
            exported ONNX file, which runs in ONNX Runtime.
        config: An mmssod or MMDetection config, for custom modules or an external checkpoint.
        model: 'teacher' or 'student'; by default `model.semi_test_cfg.predict_on`.
        device: Such as 'cpu' or 'cuda:1'; by default a GPU if there is one.
        refine: Pass the boxes through the run's refiners, or through SAM if it has none.
        tile: True or a side in pixels to detect on tiles, False for whole images; by default as in
            training.
        masks: Add a polygon to each box, with SAM.
    """
    from mmssod.apis.load import load_detector
    from mmssod.apis.model import Model

    return Model(load_detector(run, config, model, device, refine, tile, masks))


def train(
    labeled: _Path | Sequence[_Path] | None = None,
    unlabeled: _Path | Sequence[_Path] | None = None,
    work_dir: _Path = 'run',
    *,
    val: _Path | Sequence[_Path] | None = None,
    steps: int | None = None,
    preset: str | None = None,
    config: _Path | None = None,
    options: Mapping[str, Any] | None = None,
    baseline: bool = False,
    resume: bool = False,
    **init_options: Any,
) -> 'Model':
    """Train a detector in this process, as `mmssod init` and `mmssod train` do, and load it.

    Args:
        labeled: Annotation datasets. Required without `config`.
        unlabeled: Directories, lists or videos; without any, training is supervised.
        work_dir: The run directory. It also gets `config.generated.py`.
        val: Annotation datasets to validate on; by default labeled images are held out.
        steps: The number of optimizer steps.
        preset: 'cpu', 'gpu' or 'paper'; by default 'gpu' if there is one.
        config: A config file to train instead of a generated one. `labeled`, `unlabeled`, `val`
            and `steps` override its entries.
        options: Config overrides by dotted key, such as `{'randomness.seed': 1}`.
        baseline: Train the matched supervised run.
        resume: Continue the run in `work_dir`.
        init_options: Other options of `mmssod init`, such as `method` and `weights`.

    Returns:
        The model at its best checkpoint.
    """
    from mmssod.apis.model import Model
    from mmssod.apis.train_model import train_and_load

    sources = dict(labeled=labeled, unlabeled=unlabeled, val=val)
    init_options['preset'] = preset
    return Model(
        train_and_load(
            work_dir, sources, config, steps, options or {}, baseline, resume, init_options
        )
    )
