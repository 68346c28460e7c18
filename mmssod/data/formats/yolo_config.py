"""YOLO dataset configurations (data.yaml, obj.data) and class lists."""

import os
import re
from dataclasses import dataclass, field
from functools import cache

import yaml

from mmssod.data.files import (
    is_within,
    list_file_names,
    read_head,
    read_small_file,
)
from mmssod.data.formats.directory_cache import (
    iter_path_suffixes,
    resolve_child,
)
from mmssod.data.formats.list_files import read_lines
from mmssod.data.images import is_image_name
from mmssod.data.problems import DataIssue
from mmssod.errors import UserError

CLASS_FILE_NAMES = ('classes.txt', 'labels.txt', 'names.txt', 'label_list.txt', '_darknet.labels')
CONFIG_SUFFIXES = ('.yaml', '.yml', '.data')
_DATASET_KEY = re.compile(rb'(?<![\w-])(names|nc|train)\W?\s*[:=]', re.IGNORECASE)
_CLASS_KEY = re.compile(rb'(?<![\w-])(names|nc)\W?\s*[:=]', re.IGNORECASE)
_SUBSET_BY_KEY = {'train': 'train', 'val': 'val', 'valid': 'val', 'validation': 'val'}
_NON_SUBSET_KEYS = ('path', 'names', 'nc', 'classes', 'backup', 'download', 'results', 'eval')
_MAX_PARENT_LEVELS = 3
MAX_CLASS_COUNT = 10_000  # for classes without names


@dataclass
class YoloConfig:
    """A dataset configuration or a class list. In `names`, '' is an index without a class."""

    file: str = ''
    names: list[str] = field(default_factory=list)
    class_count: int = 0  # `nc`, used if there are no names
    subsets: dict[str, list[str]] = field(default_factory=dict)  # directories, lists and images
    has_keypoints: bool = False
    problems: list[DataIssue] = field(default_factory=list)


def read_configs(directory: str, names: list[str]) -> list[YoloConfig]:
    """Read the YAML and Darknet dataset configurations among the files `names` of `directory`."""
    configs = []
    for name in names:
        if name.lower().endswith(CONFIG_SUFFIXES):
            head = read_head(path := os.path.join(directory, name))
            try:
                configs += [read_config(path)] if _DATASET_KEY.search(head) else []
            except UserError:
                if _CLASS_KEY.search(head):  # otherwise it is another program's file
                    raise
    return configs


class ClassListFinder:
    """Finds the class list that is nearest to a label directory."""

    def __init__(self) -> None:
        self._read_class_list = cache(_read_class_list)

    def find(self, directory: str) -> YoloConfig:
        """Return the class list in `directory` or its parents, or an empty configuration."""
        for _ in range(_MAX_PARENT_LEVELS + 1):
            if config := self._read_class_list(directory):
                return config
            directory = os.path.dirname(directory)
        return YoloConfig()


def _read_class_list(directory: str) -> YoloConfig | None:
    names = list_file_names(directory)
    for config in read_configs(directory, names):
        if config.names:
            return YoloConfig(config.file, config.names, has_keypoints=config.has_keypoints)
    for name in names:
        if name.lower() in CLASS_FILE_NAMES or name.lower().endswith('.names'):
            path = os.path.join(directory, name)
            return YoloConfig(path, _read_class_names(path))
    return None


def _read_class_names(path: str) -> list[str]:
    """Return one name per line. A blank line keeps its index, unless it is trailing."""
    names = read_lines(path, keep_blank=True)
    while names and not names[-1]:
        names.pop()
    return names


def read_config(path: str) -> YoloConfig:
    directory = os.path.dirname(path)
    entries = {str(key).lower(): value for key, value in _read_entries(path).items()}
    class_count = str(entries['nc']) if isinstance(entries.get('nc'), str) else ''
    config = YoloConfig(
        path,
        _parse_names(entries.get('names') or [], path),
        min(int(class_count), MAX_CLASS_COUNT) if class_count.isdecimal() else 0,
        has_keypoints='kpt_shape' in entries,
    )
    base = entries['path'] if isinstance(entries.get('path'), str) else ''
    for key, value in entries.items():
        for entry in value if isinstance(value, list) else [value]:
            if key in _NON_SUBSET_KEYS or not isinstance(entry, str) or entry in ('', 'null', '~'):
                continue
            if key in _SUBSET_BY_KEY:
                if resolved_path := resolve_config_path(directory, base, entry):
                    config.subsets.setdefault(_SUBSET_BY_KEY[key], []).append(resolved_path)
                else:
                    config.problems.append(
                        DataIssue(path, f"names '{entry}', which does not exist")
                    )
            elif '\n' not in entry and (
                resolved_path := resolve_config_path(directory, base, entry)
            ):
                is_list = resolved_path.lower().endswith('.txt')
                if is_list or os.path.isdir(resolved_path) or is_image_name(resolved_path):
                    config.subsets.setdefault(key, []).append(resolved_path)
    train_paths = config.subsets.get('train')
    config.subsets = {
        name: paths
        for name, paths in config.subsets.items()
        if train_paths and (name == 'train' or paths != train_paths)
    }
    return config


def _parse_names(names: object, path: str) -> list[str]:
    if isinstance(names, str):
        file = resolve_config_path(os.path.dirname(path), '', names)
        if file is None:
            raise UserError(f"{path} takes its class names from '{names}', which does not exist.")
        return _read_class_names(file)
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UserError(f"The 'names' in {path} must be numbered from 0 without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"The 'names' in {path} must be a plain list of class names.")
    return [name.strip() for name in names]


def _read_entries(path: str) -> dict:
    if path.lower().endswith('.data'):
        pairs = (line.partition('=') for line in read_lines(path))
        return {key.strip(): value.strip() for key, _, value in pairs}
    try:
        # BaseLoader constructs only strings, so the classes 'no' and '007' keep their names.
        entries = yaml.load(read_small_file(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = ' '.join(str(error).split())
        raise UserError(f'{path} is not valid YAML ({cause}); fix it.') from None
    return entries if isinstance(entries, dict) else {}


def resolve_config_path(directory: str, base: str, entry: str) -> str | None:
    """Resolve `base/entry`, which may be from another machine, by its suffixes in `directory`."""
    path = os.path.join(base, entry.replace('\\', '/')).replace('\\', '/').rstrip('/')
    suffixes = [
        path_suffix
        for path_suffix in iter_path_suffixes(path)
        if path_suffix and not path_suffix.startswith(('/', '..'))
    ]
    # The base name alone ('images') may be another subset's directory, so it is tried last.
    for candidate in [*suffixes[:-1], path, *suffixes[-1:]]:
        if resolved_path := resolve_child(directory, candidate):
            return resolved_path
    return None


def select_config(configs: list[YoloConfig]) -> YoloConfig:
    """Select one directory's configuration: one with names, and data.yaml before obj.data."""
    configs = [config for config in configs if config.names] or configs
    configs = [config for config in configs if not config.file.lower().endswith('.data')] or configs
    if any(config.subsets != configs[0].subsets for config in configs):
        files = ', '.join(config.file for config in configs)
        raise UserError(f'There are several dataset configurations ({files}); give one of these.')
    return configs[0]


def select_class_list(config: YoloConfig, nearest_config: YoloConfig) -> YoloConfig:
    """Prefer `config`, unless it has no names or a subdirectory lists them in its own order."""
    if not config.names:
        return nearest_config if nearest_config.names else config
    config_directory, directory = os.path.dirname(config.file), os.path.dirname(nearest_config.file)
    is_nested = directory != config_directory and is_within(directory, config_directory)
    is_reordering = nearest_config.names and set(nearest_config.names) <= {*config.names, ''}
    return nearest_config if is_nested and is_reordering else config
