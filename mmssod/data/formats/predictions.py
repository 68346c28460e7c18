"""Distinguishing corrected labels from unmodified predictions in a labeled source."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from mmssod.data.files import MANIFEST_NAME
from mmssod.data.formats.annotations import AnnotationSubset
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.writers import has_valid_checksum
from mmssod.data.manifest import compute_content_hash, read_manifest
from mmssod.data.problems import DataIssue, format_count

_LABEL_SUFFIXES = ('.txt', '.xml', '.json')
_SAMPLE_BYTES = 2**19  # read from each end of an annotation file
# By description: a pattern that matches once per box, and one that matches once per predicted box.
_PREDICTION_MARKERS = {
    'a score': (rb'"bbox"\s*:', rb'"score"\s*:\s*(?:0?\.\d|[01]\b|[\d.]+e-)'),
    "Label Studio's origin 'prediction'": (rb'"origin"\s*:', rb'"origin"\s*:\s*"prediction"'),
    "CVAT's source 'auto'": (rb'<box\s', rb'<box\s[^>]*source="auto"'),
}
_CORRECTION_HINT = (
    "training would learn the model's own errors, so correct them in an annotation tool"
)


@dataclass
class PredictionFiles:
    """The predictions below a source's root. A source that is itself predictions has none."""

    directories: set[str] = field(default_factory=set)  # every directory inside predictions
    unmodified_files: set[str] = field(default_factory=set)
    skipped_paths: set[str] = field(default_factory=set)  # inside output without any correction
    problems: list[DataIssue] = field(default_factory=list)


def find_predictions(tree: SourceTree, subsets: Sequence[AnnotationSubset]) -> PredictionFiles:
    """Compare each predictions directory with its manifest, and each file with its checksum."""
    predictions, uncorrected_outputs = PredictionFiles(), []
    for root in list(tree.directories)[1:]:
        if not os.path.exists(os.path.join(root, MANIFEST_NAME)):
            continue
        directories = [
            subdirectory
            for subdirectory in tree.directories
            if PurePath(subdirectory).is_relative_to(root)
        ]
        predictions.directories.update(directories)
        expected_hashes = {
            os.path.normpath(os.path.join(root, name)): content_hash
            for name, content_hash in read_manifest(root).items()
            if name.lower().endswith(_LABEL_SUFFIXES)
        }
        files = {
            os.path.join(directory, name)
            for directory in directories
            for name in tree.directories[directory]
            if name.lower().endswith(_LABEL_SUFFIXES)
        }
        unmodified_paths = {
            path
            for path in files & expected_hashes.keys()
            if compute_content_hash(path) == expected_hashes[path]
        }
        if not expected_hashes:
            message = 'holds predictions without content hashes; all are used as corrected labels'
            predictions.problems.append(DataIssue(root, message))
        elif unmodified_paths == files == expected_hashes.keys():
            predictions.skipped_paths.update(directories)
            uncorrected_outputs.append(root)
        predictions.unmodified_files |= unmodified_paths
    for path in [file for subset in subsets if subset.format == 'coco' for file in subset.files]:
        if len(subsets) > 1 and has_valid_checksum(Path(path)):
            predictions.skipped_paths.add(path)
            uncorrected_outputs.append(path)
    message = 'not used (predictions without any correction); to use it, give it as a source'
    predictions.problems += [DataIssue(path, message) for path in uncorrected_outputs]
    used_files = [
        file
        for subset in subsets
        for file in subset.files
        if predictions.skipped_paths.isdisjoint([subset.directory, file])
    ]
    predictions.problems += report_uncorrected_files(used_files)
    predictions.problems += _report_uncorrected_directory(tree.root)
    return predictions


def _report_uncorrected_directory(root: str) -> list[DataIssue]:
    """Report the unmodified label files of a source that is itself `mmssod predict` output."""
    is_unmodified = [
        compute_content_hash(os.path.join(root, name)) == content_hash
        for name, content_hash in read_manifest(root).items()
        if name.startswith(('labels/', 'Annotations/'))
    ]
    if not any(is_unmodified):
        return []
    counts = f'{sum(is_unmodified):,} of {format_count(len(is_unmodified), "label file")}'
    return [DataIssue(root, f'{counts} are uncorrected predictions; {_CORRECTION_HINT}')]


def report_uncorrected_files(paths: Iterable[str]) -> list[DataIssue]:
    """Report the annotation files that hold only predictions, from mmssod or any other tool."""
    problems = []
    for path in paths:
        if not path.lower().endswith(('.json', '.xml')):
            continue
        if has_valid_checksum(Path(path)):
            problems.append(
                DataIssue(path, f'holds uncorrected predictions of mmssod; {_CORRECTION_HINT}')
            )
        elif marker := _find_prediction_marker(path):
            message = f'probably holds uncorrected predictions, as its boxes have {marker}'
            problems.append(DataIssue(path, f'{message}; {_CORRECTION_HINT}'))
    return problems


def _find_prediction_marker(path: str) -> str | None:
    """Describe the marker that every box in a sample of the file has, if there is one."""
    with open(path, 'rb') as file:
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(os.path.getsize(path) - _SAMPLE_BYTES, file.tell()))
        sample += file.read()
    max_truncated_boxes = 2 if os.path.getsize(path) > len(sample) else 0
    for description, patterns in _PREDICTION_MARKERS.items():
        box_count, predicted_count = (len(re.findall(pattern, sample)) for pattern in patterns)
        if box_count and predicted_count >= max(box_count - max_truncated_boxes, 1):
            return description
    return None
