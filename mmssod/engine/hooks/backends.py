"""Writes scalars and images to mmengine's visualizer backends, adapted to each service."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.visualization import MLflowVisBackend, Visualizer, WandbVisBackend

from mmssod.errors import UserError

WANDB_STEP_KEY = 'iter'  # mmengine does not pass the step to W&B, which counts calls instead.


class BackendWriter:
    """Opens the backends of `visualizer`, so that a missing package fails before the first step."""

    def __init__(self, visualizer: Visualizer, cfg: Config) -> None:
        self.backends = list(visualizer._vis_backends.values())
        for backend in self.backends:
            if isinstance(backend, MLflowVisBackend):
                _configure_mlflow(backend, cfg)
            try:
                experiment = backend.experiment
            except ImportError as error:
                raise UserError(
                    f'{type(backend).__name__} in visualizer.vis_backends cannot start: {error}'
                ) from None
            if isinstance(backend, WandbVisBackend):
                experiment.define_metric('*', step_metric=WANDB_STEP_KEY)

    def write_scalars(self, scalars: Mapping[str, Any], step: int) -> None:
        for backend in self.backends:
            values = dict(scalars)
            if isinstance(backend, WandbVisBackend):
                values[WANDB_STEP_KEY] = step
            elif isinstance(backend, MLflowVisBackend):
                values = {_escape_mlflow_name(name): value for name, value in values.items()}
            backend.add_scalars(values, step=step)

    def write_image(self, name: str, image: np.ndarray, step: int) -> None:
        """Write an (H, W, 3) uint8 RGB image."""
        for backend in self.backends:
            if isinstance(backend, WandbVisBackend):
                wandb = backend.experiment
                wandb.log({name: wandb.Image(image), WANDB_STEP_KEY: step})
            elif isinstance(backend, MLflowVisBackend):  # It takes a file name, and no step.
                backend.add_image(f'{name}/{step:07}.png', image)
            else:
                backend.add_image(name, image, step=step)


def _configure_mlflow(backend: MLflowVisBackend, cfg: Config) -> None:
    """Default to a database in the run directory: MLflow rejects mmengine's default file store."""
    backend.cfg = cfg  # `close` uploads the logs in its `work_dir`.
    backend._tracking_uri = backend._tracking_uri or os.environ.get('MLFLOW_TRACKING_URI')
    if not backend._tracking_uri:
        directory = Path(cfg.work_dir).resolve()
        backend._tracking_uri = f'sqlite:///{directory / "mlflow.db"}'
        if backend._artifact_location is None:
            # The location applies only to a new experiment, and 'Default' always exists.
            backend._exp_name = backend._exp_name or 'mmssod'
            backend._artifact_location = str(directory / 'mlartifacts')
            backend._artifact_suffix = ()  # Each start would copy the earlier copies of the logs.


def _escape_mlflow_name(name: str) -> str:
    """Replace what MLflow rejects in a metric name, and a class name may have, with its code."""
    return re.sub(r'[^\w/. -]|(?<=/)[/.]|/$', lambda match: f'_{ord(match[0]):x}_', name)
