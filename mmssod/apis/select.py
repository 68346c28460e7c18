"""Choosing the images to label next."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

from mmssod.apis._curation_setup import check_output_overlap, load_run, show_progress
from mmssod.apis.predict import find_inputs
from mmssod.curation.encoder import PatchEncoder
from mmssod.curation.patch_probes import PrototypeProbe, compute_class_coverage
from mmssod.curation.selection import (
    compute_uncertainty,
    iter_selection,
    preselect_images,
)
from mmssod.data.config import DataConfig
from mmssod.data.duplicates import NearDuplicateIndex
from mmssod.data.files import PathLike
from mmssod.data.fingerprints import compute_fingerprints
from mmssod.data.formats.task_writer import COCO_FILE, TASKS_FILE, TaskWriter
from mmssod.data.formats.writers import open_writer
from mmssod.data.frame_cache import extract_frames
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.images import UnreadableImageError
from mmssod.data.label_checks import are_duplicate_images
from mmssod.data.problems import DataIssue, format_count
from mmssod.data.video import is_video_name
from mmssod.engine.detector import Detector
from mmssod.errors import UserError
from mmssod.utils.signals import exit_on_termination
from mmssod.utils.validation import validate_integer

# The encoder is slower than the detector, so it runs on preselected and sampled images only.
MIN_CANDIDATE_COUNT, CANDIDATE_COUNT_FACTOR, MAX_REFERENCE_COUNT = 2000, 10, 1000
GRID_SIDE_RANGE = (12, 24)


@dataclass(frozen=True)
class SelectionResult:
    """The selected images, in order of selection."""

    output: str
    paths: list[str]  # the copies in `output`
    source_paths: list[str]  # for a video frame, its file in the frame cache
    candidate_count: int
    problems: list[DataIssue]

    def __str__(self) -> str:
        return (
            f'Chose {len(self.paths):,} of {format_count(self.candidate_count, "image")}. Wrote '
            f'{self.output}: images/, with pre-labels in {COCO_FILE} (CVAT) and {TASKS_FILE}.'
        )


def select_images(
    source: PathLike | Detector,
    images: PathLike | Sequence[PathLike],
    count: int = 50,
    output: PathLike = 'next',
    *,
    exclude: PathLike | Sequence[PathLike] = (),
    min_score: float | None = None,
    encoder: str | None = None,
    data_root: PathLike | None = None,
    **detector_options: Any,
) -> SelectionResult:
    """Choose images by rare classes, uncertainty and diversity, and write them with pre-labels.

    Args:
        source: A run directory, a checkpoint or its loaded detector.
        images: Images, videos, and directories or lists of them.
        count: The number of images to choose. Fewer are chosen if the others are copies.
        output: The directory to create. Only an unmodified earlier output is replaced.
        exclude: More images to treat as labeled, in the forms of `images`.
        min_score: The score threshold of the pre-labels; by default the run's, per class.
        encoder: The name of a `PatchEncoder`.
        data_root: Overrides the run's `data.root`.
        detector_options: `config`, `model` and `device`, as for `mmssod.load`.
    """
    validate_integer('count (-n)', count)
    output = os.path.expanduser(output)
    detector, data = load_run(source, data_root, **detector_options)
    thresholds, problems = detector.get_thresholds(min_score), list[DataIssue]()
    excluded_paths = _list_images(exclude, detector, problems)
    reference_paths = list(dict.fromkeys(chain(data.labeled.paths, excluded_paths, data.val.paths)))
    pool_paths, reference_set = _list_images(images, detector, problems), set(reference_paths)
    check_output_overlap(output, chain(reference_paths, pool_paths))
    candidates = PackedPaths(path for path in pool_paths if path not in reference_set)
    patch_encoder = PatchEncoder(
        encoder, data.labeled, GRID_SIDE_RANGE, detector.device, detector.intensity_range
    )
    with exit_on_termination(), open_writer(TaskWriter, output, data.classes, os.sep) as writer:
        candidate_count = max(MIN_CANDIDATE_COUNT, CANDIDATE_COUNT_FACTOR * count)
        paths, class_scores, uncertainties = _preselect_candidates(
            detector, candidates, candidate_count, problems
        )
        presence_scores, embeddings, reference_embeddings = _encode_images(
            patch_encoder, data.labeled, reference_paths, paths
        )
        order = iter_selection(
            (presence_scores + class_scores) / 2,
            uncertainties,
            embeddings,
            reference_embeddings,
            np.array([len(indices) for indices in _list_class_images(data.labeled)]),
            _make_duplicate_predicate(paths, reference_paths),
        )
        selected = list(islice(order, count))
        if not selected:
            raise UserError(
                f'None of the {len(pool_paths):,} images can be chosen, as each is labeled, blank '
                'or unreadable: give other images.'
            )
        selected_paths = [paths[index] for index, _ in selected]
        for result in detector.detect_sources(selected_paths, on_warning=lambda _: None):
            pre_labels = detector.select_detections(result, thresholds)
            writer.add(selected_paths[result.source_index], result.size, pre_labels)
    if near_duplicate_count := sum(is_near_duplicate for _, is_near_duplicate in selected):
        message = (
            f'Only the first {len(selected) - near_duplicate_count} images are distinct. The other '
            f'{near_duplicate_count} closely resemble a labeled or chosen image, as the frames of '
            'a fixed camera do; if that is not expected, lower count (-n).'
        )
        problems.insert(0, DataIssue('', message))
    if len(selected) < count:
        message = f'Fewer than {count} images were chosen: the others are labeled, copies or blank.'
        problems.insert(0, DataIssue('', message))
    copied_paths = cast(TaskWriter, writer).image_paths
    return SelectionResult(output, copied_paths, selected_paths, len(pool_paths), problems)


def _list_images(
    sources: PathLike | Sequence[PathLike], detector: Detector, problems: list[DataIssue]
) -> PackedPaths:
    """Return the images of `sources`, and the sampled frames of their videos as cached files."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    paths = find_inputs(sources)[0] if sources else PackedPaths()
    options = DataConfig(detector.config.data).video
    videos, video_problems = extract_frames(list(filter(is_video_name, paths)), options)
    problems += video_problems
    files = (path for path in paths if not is_video_name(path))
    return PackedPaths(chain(files, *(video.frame_paths for video in videos)))


def _preselect_candidates(
    detector: Detector, paths: PackedPaths, candidate_count: int, problems: list[DataIssue]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return up to `candidate_count` readable paths, their class scores and uncertainties."""
    class_scores = np.zeros((len(paths), len(detector.classes)), np.float32)
    uncertainties = np.full(len(paths), np.nan)
    results = detector.detect_sources(
        paths,
        on_unreadable=lambda path, reason: problems.append(DataIssue(path, f'skipped: {reason}')),
        on_warning=lambda message: problems.append(DataIssue('', message)),
    )
    with closing(results):
        for result in show_progress(results, 'Detecting', len(paths)):
            index, detections = result.source_index, result.detections
            np.maximum.at(class_scores[index], detections.labels, detections.scores)
            uncertainties[index] = compute_uncertainty(detections.scores)
    rows = np.flatnonzero(~np.isnan(uncertainties))
    rows = rows[preselect_images(class_scores[rows], candidate_count)]
    return [paths[row] for row in rows], class_scores[rows], uncertainties[rows]


def _list_class_images(images: ImageSet) -> list[np.ndarray]:
    """Return, for each class, the indices of the images that contain it."""
    box_images = images.box_images
    return [np.unique(box_images[images.labels == label]) for label in range(len(images.classes))]


def _encode_images(
    encoder: PatchEncoder, labeled: ImageSet, reference_paths: list[str], paths: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the class presences and embeddings of `paths`, and embeddings of `reference_paths`."""
    rng, probe, embeddings = np.random.default_rng(0), PrototypeProbe(), {}
    max_images_per_class = max(MAX_REFERENCE_COUNT // len(labeled.classes), 1)
    sampled_indices = [
        rng.permutation(indices)[:max_images_per_class] for indices in _list_class_images(labeled)
    ]
    for index in show_progress(
        np.unique(np.concatenate(sampled_indices)), 'Encoding labeled images'
    ):
        patches = encoder.read_patches(labeled.paths[index])
        probe.add(patches, compute_class_coverage(labeled, index, patches.shape[:2]))
        embeddings[labeled.paths[index]] = patches.mean((0, 1))
    unencoded_paths = [path for path in reference_paths if path not in embeddings]
    for index in show_progress(
        rng.permutation(len(unencoded_paths))[:MAX_REFERENCE_COUNT], 'Encoding'
    ):
        with suppress(UnreadableImageError):  # in `exclude`
            embeddings[unencoded_paths[index]] = encoder.read_patches(unencoded_paths[index]).mean(
                (0, 1)
            )
    vectors, presence_scores = (
        list(embeddings.values()),
        np.zeros((len(paths), len(labeled.classes))),
    )
    for index, path in enumerate(show_progress(paths, 'Encoding candidates')):
        patches = encoder.read_patches(path)
        presence_scores[index] = probe.estimate_presence(patches).numpy()
        vectors.append(patches.mean((0, 1)))
    # Centering removes what all images of a domain share.
    embedding_matrix = torch.stack(vectors)
    centered_embeddings = F.normalize(embedding_matrix - embedding_matrix.mean(0)).numpy()
    return (
        presence_scores,
        centered_embeddings[len(embeddings) :],
        centered_embeddings[: len(embeddings)],
    )


def _make_duplicate_predicate(
    paths: list[str], reference_paths: list[str]
) -> Callable[[int], bool]:
    """Return whether an index into `paths` is blank, or a copy of a reference or an earlier one."""
    all_paths = reference_paths + paths
    fingerprints = compute_fingerprints(all_paths)
    candidate_fingerprints = fingerprints[len(reference_paths) :]
    queries, targets, is_match = NearDuplicateIndex(all_paths, fingerprints).find_pairs(
        candidate_fingerprints
    )
    matches = defaultdict(set)
    for query, target in zip(queries[is_match].tolist(), targets[is_match].tolist()):
        matches[query].add(target)
    is_visited = np.arange(len(all_paths)) < len(reference_paths)

    def is_duplicate(index: int) -> bool:
        matched_paths = [all_paths[target] for target in matches[index] if is_visited[target]]
        is_visited[len(reference_paths) + index] = True
        return bool(candidate_fingerprints['is_blank'][index]) or any(
            are_duplicate_images(paths[index], original) for original in matched_paths
        )

    return is_duplicate
