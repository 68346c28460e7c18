"""YOLO text files, as Ultralytics, Darknet, Roboflow, CVAT and Label Studio lay them out."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from mmssod.data.files import (
    walk_directory,
)
from mmssod.data.formats.annotations import Annotations, AnnotationSubset, ReaderOptions
from mmssod.data.formats.directory_cache import (
    SourceTree,
    get_image_stem,
    normalize_name,
    resolve_child,
)
from mmssod.data.formats.image_finder import IMAGE_DIRECTORY_NAMES, ImageFinder
from mmssod.data.formats.label_files import create_image_finder
from mmssod.data.formats.list_files import read_list_entries
from mmssod.data.formats.subsets import (
    get_annotation_batch_path,
    get_image_directory_names,
    infer_split,
)
from mmssod.data.formats.yolo_config import (
    CLASS_FILE_NAMES,
    CONFIG_SUFFIXES,
    MAX_CLASS_COUNT,
    ClassListFinder,
    YoloConfig,
    read_config,
    read_configs,
    resolve_config_path,
    select_class_list,
    select_config,
)
from mmssod.data.formats.yolo_rows import is_label_file, parse_label_files
from mmssod.data.images import is_image_name
from mmssod.data.problems import DataIssue
from mmssod.errors import UserError
from mmssod.utils.containers import group_by_key

IMAGE_DIRECTORIES = tuple(name for name in IMAGE_DIRECTORY_NAMES if name != 'data')
LABEL_DIRECTORIES = ('labels', 'label', 'annotations', 'annotation')

_MAX_NORMALIZED_COORDINATE = 2  # boxes may exceed the image, but larger values are pixels
_MAX_SAMPLED_FILES = 200


class DirectoryPair(NamedTuple):
    images: str
    labels: str
    image_names: list[str] | None = None  # None selects every image in the directory


PairProvider = Callable[[], list[DirectoryPair]]


def list_label_names(directory: str, options: ReaderOptions) -> list[str]:
    return sorted(
        name
        for name in options.directory_cache.get_listing(directory).names
        if name[-4:].lower() == '.txt' and name[0] != '.' and name.lower() not in CLASS_FILE_NAMES
    )


def get_label_key(label_name: str) -> str:
    """Return the normalized stem of the image of 'a.txt' or 'a.jpg.txt'."""
    return normalize_name(get_image_stem(label_name[:-4]))


def find_parallel_directories(
    directory: str, old_names: tuple[str, ...], new_names: tuple[str, ...]
) -> list[str]:
    """Replace the last of `old_names` in `directory` by each of `new_names`; keep what exists."""
    components, lowercase_names = directory.split(os.sep), [name.lower() for name in old_names]
    indices = [index for index, name in enumerate(components) if name.lower() in lowercase_names]
    if not indices:
        return []
    parent, remainder = (
        os.sep.join(components[: indices[-1]]) + os.sep,
        components[indices[-1] + 1 :],
    )
    paths = (resolve_child(parent, os.path.join(name, *remainder)) for name in new_names)
    return [path for path in paths if path]


def pair_label_directory(directory: str, root: str, options: ReaderOptions) -> list[DirectoryPair]:
    """Find the images of a label directory under `root`, by directory name or else by stem."""
    if options.images:
        subpath = re.sub(r'^labels\b', '.', os.path.relpath(directory, root), flags=re.IGNORECASE)
        candidates = [resolve_child(options.images, subpath) or options.images]
    else:
        parallel_directories = find_parallel_directories(
            directory, LABEL_DIRECTORIES, IMAGE_DIRECTORIES
        )
        candidates = [directory, *parallel_directories]
    stems = [name[:-4] for name in list_label_names(directory, options)]
    for candidate in candidates:
        if any(map(options.directory_cache.get_listing(candidate).find_image, stems)):
            return [DirectoryPair(candidate, directory)]
    # The image directories found by stem may be shared, so only labeled images are selected.
    finder = create_image_finder(directory, options)
    paths = [path for path in finder.find(stems) if path not in finder.missing]
    pairs = [DirectoryPair(item, directory, names) for item, names in _group_paths(paths).items()]
    return pairs or [DirectoryPair(candidates[-1], directory)]


def pair_subset_entries(entries: list[str], options: ReaderOptions) -> list[DirectoryPair]:
    """Find the labels of a subset, whose `entries` are image directories, lists and images."""
    pairs, image_paths = [], []
    for entry in dict.fromkeys(entries):
        if os.path.isdir(entry):
            pairs += _pair_image_tree(entry, options)
        elif is_image_name(entry):
            image_paths.append(entry)
        else:
            pairs += _pair_image_list(entry, options)
    return pairs + [
        DirectoryPair(directory, _find_label_directory([directory], names, options), names)
        for directory, names in _group_paths(image_paths).items()
    ]


def _group_paths(paths: list[str]) -> dict[str, list[str]]:
    return group_by_key(path.rpartition(os.sep)[::2] for path in dict.fromkeys(paths))


def _pair_image_tree(root: str, options: ReaderOptions) -> list[DirectoryPair]:
    pairs, pairs_without_images = list[DirectoryPair](), list[DirectoryPair]()
    for directory, names in walk_directory(root):
        image_names = list(filter(is_image_name, names))
        pair = DirectoryPair(directory, _find_label_directory([directory], image_names, options))
        (pairs if image_names else pairs_without_images).append(pair)
    # Labels without an image directory are kept, so that their images are reported missing.
    paired_directories = {pair.labels for pair in pairs}
    unpaired_directories = {
        pair.labels: pair for pair in pairs_without_images if pair.labels not in paired_directories
    }
    return pairs + list(unpaired_directories.values())


def _pair_image_list(path: str, options: ReaderOptions) -> list[DirectoryPair]:
    list_directory, entries = os.path.dirname(path), read_list_entries(path)
    paths = ImageFinder(list_directory, options, get_image_directory_names(path)).find_distinct(
        entries, path
    )
    groups = defaultdict(list)
    for image_path, entry in dict(zip(paths, entries)).items():
        directory, _, name = image_path.rpartition(os.sep)
        groups[directory, entry.replace('\\', '/').rpartition('/')[0]].append(name)
    pairs = []
    for (directory, listed_directory), names in groups.items():
        # In an export without images, the labels are at the listed location.
        listed_directories = [
            resolve_config_path(list_directory, '', item)
            for item in (listed_directory.replace('images', 'labels'), listed_directory)
        ]
        candidates = [directory, *filter(None, listed_directories)]
        pairs.append(
            DirectoryPair(directory, _find_label_directory(candidates, names, options), names)
        )
    return pairs


def _find_label_directory(
    directories: list[str], image_names: list[str], options: ReaderOptions
) -> str:
    """Return the first directory at or near `directories` that has labels for `image_names`."""
    keys = {normalize_name(get_image_stem(name)) for name in image_names}
    for directory in directories:
        parallel_directories = find_parallel_directories(
            directory, IMAGE_DIRECTORIES, LABEL_DIRECTORIES
        )
        for candidate in filter(
            None, (*parallel_directories, resolve_child(directory, 'labels'), directory)
        ):
            label_names = list_label_names(candidate, options)
            if any(not keys or get_label_key(name) in keys for name in label_names):
                return candidate
    return directories[0]


def _report_ambiguous_rows(file: str, configs: list[YoloConfig]) -> DataIssue:
    """Report rows that may be polygons or keypoints; raise if no YAML file implies polygons."""
    cause = 'has rows that are valid both as polygons and as boxes with keypoints'
    for config in configs:
        if config.file.lower().endswith(('.yaml', '.yml')):
            return DataIssue(
                file, f'{cause}; they are read as polygons, since {config.file} has no kpt_shape'
            )
    raise UserError(
        f"{file} {cause}. Add a data.yaml with the class 'names' to {os.path.dirname(file)}: "
        "with 'kpt_shape: [KEYPOINT_COUNT, 2 or 3]' for keypoints, or without it for polygons."
    )


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    """Return the subsets of each dataset configuration, and the label directories outside them."""
    class_lists = ClassListFinder()
    subsets, assigned_directories, declared_batches = [], set[str](), set()
    for directory, names in tree.directories.items():  # parents precede their children
        configs = [config for config in read_configs(directory, names) if config.subsets]
        if not configs:
            continue
        config = select_config(configs)
        providers = _create_pair_providers(config, options)
        label_directories = {pair.labels for pair in providers['train']()}
        if label_directories <= assigned_directories:
            continue
        for provider in providers.values():
            with suppress(UserError):  # raised again if that subset is read
                assigned_directories.update(pair.labels for pair in provider())
        declared_batches.add(get_annotation_batch_path(directory, tree.root))
        files = [
            path
            for yolo_config in configs
            for paths in yolo_config.subsets.values()
            for path in paths
        ]
        name = tree.get_relative_path(config.file)
        declared_subsets = _create_declared_subsets(name, config, providers, class_lists, options)
        subsets += [replace(subset, files=files) for subset in declared_subsets]

    directories = _find_label_directories(tree, options)
    if not directories and not subsets:  # the source may be the image directory
        for root in find_parallel_directories(tree.root, IMAGE_DIRECTORIES, LABEL_DIRECTORIES):
            if directories := _find_label_directories(tree := SourceTree(root), options):
                break
    for directory in directories:
        is_declared = get_annotation_batch_path(directory, tree.root) in declared_batches
        if not is_declared and directory not in assigned_directories:
            name = tree.get_relative_path(directory)
            provider = partial(pair_label_directory, directory, tree.root, options)
            read = partial(_read_pairs, provider, YoloConfig(), class_lists, options)
            subsets.append(AnnotationSubset(name, infer_split(name), directory, read, 'directory'))
    return subsets


def get_file_subsets(path: str, options: ReaderOptions) -> list[AnnotationSubset]:
    if path.lower().endswith(CONFIG_SUFFIXES):
        config = read_config(path)
        if not config.subsets:
            raise UserError(f"{path} has no 'train' entry with an existing path; fix it.")
        providers = _create_pair_providers(config, options)
        name = os.path.basename(path)
        return _create_declared_subsets(name, config, providers, ClassListFinder(), options)
    directory, class_lists = os.path.dirname(path), ClassListFinder()
    provider = partial(pair_subset_entries, [path], options)
    read = partial(_read_pairs, provider, class_lists.find(directory), class_lists, options)
    return [AnnotationSubset(path, '', directory, read)]


def _create_pair_providers(config: YoloConfig, options: ReaderOptions) -> dict[str, PairProvider]:
    return {
        subset: cache(partial(pair_subset_entries, entries, options))
        for subset, entries in config.subsets.items()
    }


def _create_declared_subsets(
    name: str,
    config: YoloConfig,
    providers: dict[str, PairProvider],
    class_lists: ClassListFinder,
    options: ReaderOptions,
) -> list[AnnotationSubset]:
    return [
        AnnotationSubset(
            f"the subset '{subset}' of {name}",
            subset if subset in ('train', 'val', 'test') else '',
            os.path.dirname(config.file),
            partial(_read_pairs, provider, config, class_lists, options),
            'declared',
        )
        for subset, provider in providers.items()
    ]


def _find_label_directories(tree: SourceTree, options: ReaderOptions) -> list[str]:
    """Return the directories with YOLO rows and, if there are any, those with only negatives."""
    directories, has_rows = [], False
    for directory, _ in tree.iter_files('.txt'):
        paths = [os.path.join(directory, name) for name in list_label_names(directory, options)]
        paths = list(filter(os.path.isfile, paths))
        nonempty_paths = list(islice(filter(os.path.getsize, paths), _MAX_SAMPLED_FILES))
        if any(map(is_label_file, nonempty_paths)):
            directories.append(directory)
            has_rows = True
        elif not nonempty_paths and any(map(tree.has_image_for, paths)):
            directories.append(directory)
    return directories if has_rows else []


def _match_label_files(pair: DirectoryPair, options: ReaderOptions) -> list[tuple[str, str]]:
    """Return the path of each image with the path of its label file, or ''."""
    label_by_stem = {name[:-4]: name for name in list_label_names(pair.labels, options)}
    label_by_key = {get_label_key(name): name for name in label_by_stem.values()}
    names = pair.image_names or options.directory_cache.get_listing(pair.images).image_names
    matches = [
        (name, label_by_stem.get(stem) or label_by_key.get(normalize_name(stem)))
        for name, stem in zip(names, map(get_image_stem, names))
    ]
    if pair.image_names is None:  # a label without an image is kept, to be reported as missing
        for label in sorted(set(label_by_stem.values()) - {label for _, label in matches}):
            path = os.path.join(pair.labels, label)
            if os.path.isfile(path) and is_label_file(path):
                matches.append((f'{label[:-4]}.jpg', label))
    return [
        (f'{pair.images}{os.sep}{name}', f'{pair.labels}{os.sep}{label}' if label else '')
        for name, label in matches
    ]


def _read_pairs(
    get_pairs: PairProvider,
    config: YoloConfig,
    class_lists: ClassListFinder,
    options: ReaderOptions,
) -> Annotations:
    pairs, problems = get_pairs(), list(config.problems)
    matches: list[tuple[str, str]] = []
    ranges = []  # the class list, the label directory and the image range of each pair
    for pair in pairs:
        start = len(matches)
        matches += _match_label_files(pair, options)
        class_list = select_class_list(config, class_lists.find(pair.labels))
        ranges.append((class_list, pair.labels, start, len(matches)))
    files = [file for _, file in matches]
    if matches and not any(files):
        raise UserError(
            f'No image in {pairs[0].images} has a label file; put them beside the images, or in a '
            "'labels' directory beside 'images'."
        )

    configs = [config, *(class_list for class_list, *_ in ranges)]
    has_keypoints = any(yolo_config.has_keypoints for yolo_config in configs)
    table, box_counts, ambiguous_file = parse_label_files(files, has_keypoints)
    if ambiguous_file:
        problems.append(_report_ambiguous_rows(ambiguous_file, configs))
    box_images = np.repeat(np.arange(len(matches)), box_counts)
    is_invalid = ~np.isfinite(table[:, 1:]).all(1)
    table[is_invalid, 1:] = 0  # dropped and reported as empty, whatever their class is
    if (is_pixel_coordinate := (table[:, 1:] > _MAX_NORMALIZED_COORDINATE).any(1)).any():
        raise UserError(
            f'{files[box_images[is_pixel_coordinate.argmax()]]} has coordinates that look like '
            f"pixels; YOLO needs fractions of the image's width and height, from 0 to 1."
        )

    classes = dict.fromkeys(filter(None, config.names))  # an ordered set
    labels = np.zeros(len(table), np.int64)
    for class_list, directory, start, end in ranges:
        rows = np.arange(*np.searchsorted(box_images, [start, end]))
        rows = rows[~is_invalid[rows]]
        names = _get_class_names(class_list, table[rows, 0], box_images[rows], files)
        classes |= dict.fromkeys(filter(None, names))
        label_by_name = {name: label for label, name in enumerate(classes)}
        label_by_index = np.array([label_by_name.get(name, 0) for name in names], np.int64)
        labels[rows] = label_by_index[table[rows, 0].astype(np.int64)]
        if len(rows) and not class_list.names:
            message = 'has no names in a classes.txt or data.yaml, so classes are named by index'
            problems.append(DataIssue(directory, message))
    centers, extents = table[:, 1:3], table[:, 3:]
    return Annotations(
        paths=[path for path, _ in matches],
        sources=files,
        sizes=np.zeros((len(matches), 2)),
        classes=list(classes),
        box_images=box_images,
        boxes=np.hstack([centers - extents / 2, centers + extents / 2]),
        labels=labels,
        normalized=True,
        problems=problems,
    )


def _get_class_names(
    class_list: YoloConfig, indices: np.ndarray, box_images: np.ndarray, files: list[str]
) -> list[str]:
    """Return the name of each class index, after validating the `indices` of the boxes."""
    names = class_list.names
    class_count = len(names) or class_list.class_count or MAX_CLASS_COUNT
    if (is_unknown := ~np.isin(indices, np.arange(class_count))).any():
        row = is_unknown.argmax()
        raise UserError(
            f'{files[box_images[row]]} has the class {indices[row]:g}, but '
            f'{class_list.file or "YOLO"} has the classes 0 to {class_count - 1}; fix either file.'
        )
    blank_indices = [index for index, name in enumerate(names) if not name]
    if (is_blank := np.isin(indices, blank_indices)).any():
        row = is_blank.argmax()
        raise UserError(
            f'{files[box_images[row]]} has the class {indices[row]:g}, but line '
            f'{indices[row] + 1:g} of the class list of {class_list.file} is blank; add the name '
            'or remove the line.'
        )
    class_count = class_list.class_count or int(indices.max(initial=-1)) + 1
    return names or [str(index) for index in range(class_count)]
