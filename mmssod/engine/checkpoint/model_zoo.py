"""The index of MMDetection's model zoo, from the metafiles in the installed package."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import yaml

from mmssod.compat.configs import get_config_directory


@dataclass(frozen=True)
class ZooModel:
    """A published checkpoint, and the packaged config that builds it."""

    url: str
    config_file: Path


@cache
def read_model_zoo() -> dict[str, ZooModel]:
    """Return the models that have weights, by their metafile name and by their config's stem."""
    root = get_config_directory('mmdet').parent
    models: dict[str, ZooModel] = {}
    for metafile in sorted(root.glob('configs/**/metafile.yml')):
        metadata = yaml.load(metafile.read_bytes(), yaml.CSafeLoader)
        for entry in metadata if isinstance(metadata, list) else metadata.get('Models') or ():
            config_file = root / entry.get('Config', '')
            if isinstance(url := entry.get('Weights'), str) and config_file.is_file():
                models[entry['Name']] = ZooModel(url, config_file)
                models.setdefault(config_file.stem, models[entry['Name']])
    return models


def find_zoo_model(file_name: str) -> ZooModel | None:
    """Return the model whose published file has the base name `file_name`."""
    models = read_model_zoo().values()
    return next((model for model in models if PurePosixPath(model.url).name == file_name), None)
