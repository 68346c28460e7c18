"""Assigning the subsets of a source to training and validation by their names."""

import os
import re
from collections.abc import Sequence

from mmssod.data.formats.annotations import AnnotationSubset

ANNOTATION_DIRECTORY_PATTERN = re.compile(
    r'(annot[a-z]*|ann[os]?s?|labels?|xmls?|jsons?)(\b|_)', re.IGNORECASE
)
_SPLIT_KEYWORDS = {
    'train': ('train', 'training', 'trainval'),
    'val': ('val', 'valid', 'validation', 'eval'),
    'test': ('test', 'testing'),
}
_SPLIT_BY_KEYWORD = {
    keyword: split for split, keywords in _SPLIT_KEYWORDS.items() for keyword in keywords
}


def infer_split(name: str) -> str:
    """Return 'train', 'val', 'test' or '', according to the last split keyword in `name`."""
    keywords = [
        keyword for keyword in re.findall('[a-z]+', name.lower()) if keyword in _SPLIT_BY_KEYWORD
    ]
    return _SPLIT_BY_KEYWORD[keywords[-1]] if keywords else ''


def get_image_directory_names(path: str) -> list[str]:
    """Return candidate image directory names for a file such as instances_val2017.json."""
    stem = os.path.splitext(os.path.basename(path))[0]
    suffixes = (stem.split('_', max_splits)[-1] for max_splits in (0, 1, -1))
    return list(dict.fromkeys([*suffixes, *_SPLIT_KEYWORDS.get(infer_split(stem), ())]))


def get_annotation_batch_path(directory: str, root: str) -> tuple[str, ...]:
    """Return the path components, relative to `root`, of the batch that contains `directory`.

    A batch is one tool's output. Directories such as `labels/night` and `valid` are internal to it.
    """
    components = []
    for component in os.path.relpath(directory, root).split(os.sep):
        is_internal = ANNOTATION_DIRECTORY_PATTERN.match(component) or component == '.'
        if (is_internal and 'studio' not in component.lower()) or component.lower() == 'imagesets':
            break
        components.append(component)
    while components and infer_split(components[-1]):
        components.pop()
    return tuple(components)


def _get_natural_sort_key(name: str) -> list[str]:
    """Return a key by which 'round2' precedes 'round10'."""
    return [text.zfill(20) if text.isdigit() else text for text in re.split(r'(\d+)', name)]


def assign_splits(
    subsets: Sequence[AnnotationSubset], root: str
) -> tuple[dict[str, list[AnnotationSubset]], list[AnnotationSubset]]:
    """Group `subsets` by split.

    A subset without a split is training data, unless it is a further one of a batch that names
    its training subset. Without training data, the validation or test subsets take that split.

    Returns:
        The subsets for 'train' and 'val' in ascending order of precedence, and the unused subsets.
    """

    def get_sort_key(subset: AnnotationSubset) -> list[list[str]]:
        names = (*get_annotation_batch_path(subset.directory, root), '', subset.name)
        return list(map(_get_natural_sort_key, names))

    def get_annotation_batch_key(subset: AnnotationSubset) -> tuple[str, tuple[str, ...]]:
        return subset.format, get_annotation_batch_path(subset.directory, root)

    split_annotation_batches = {
        get_annotation_batch_key(subset) for subset in subsets if subset.split == 'train'
    }
    groups: dict[str, list[AnnotationSubset]] = {'train': [], 'val': [], 'test': [], '': []}
    for subset in sorted(subsets, key=get_sort_key):
        is_extra_subset = (
            subset.kind != 'directory'
            and get_annotation_batch_key(subset) in split_annotation_batches
        )
        groups[subset.split or ('' if is_extra_subset else 'train')].append(subset)
    if not groups['train']:
        split = 'val' if groups['val'] else 'test'
        groups['train'], groups[split] = groups[split], []
    unused_subsets = groups.pop('') + groups.pop('test')
    return groups, unused_subsets
