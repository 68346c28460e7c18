"""Screening: if few unlabeled images resemble those with labeled objects, train on those alone.

The other images are excluded, not trained as background, because they may still contain objects.

Similarity comes from pretrained backbone features. A teacher trained only on images with objects
detects one in every image with a high score, so its scores cannot separate an empty pool from a
full one.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.dist import all_gather_object, get_rank, get_world_size
from mmengine.logging import print_log
from torch import Tensor

from mmssod.data.decoding import IntensityRange
from mmssod.data.image_set import ImageSet
from mmssod.data.images import UnreadableImageError, read_image
from mmssod.data.load import LoadedData
from mmssod.data.split_files import format_image_list
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.datasets.views import collate_view
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.inference import iter_inference_views
from mmssod.engine.optimizers.builder import get_autocast_dtype
from mmssod.models import TeacherStudent, View
from mmssod.utils.distributed import synchronize_errors
from mmssod.utils.fileio import atomic_write
from mmssod.utils.validation import validate_number

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner

MAX_IMAGE_SIDE = 256  # pixels
LABELED_SAMPLE_SIZE, CENTER_SAMPLE_SIZE, TEST_SAMPLE_SIZE = 256, 64, 128
MIN_LABELED_IMAGES, MIN_KEPT_IMAGES = 5, 50
# A longer run examines as many images as it samples, which is still a small part of its cost.
MIN_EXAMINED_IMAGES = 4096
# From this `compute_pool_auc` up, a camera change can explain the pool's low similarity. Chosen on
# the first ten VOC classes, between their mostly empty pools and their degraded full pools.
CAMERA_CHANGE_AUC = 0.375
# Cosine of centered features above which two images are near-duplicates, such as video frames.
DUPLICATE_THRESHOLD = 0.7
CANONICAL_SIZE = 128  # pixels
CANONICAL_MEAN, CANONICAL_STD = 116, 50  # gray levels
BLUR_SIGMA, NOISE_STD = 0.8, 7.5  # pixels and gray levels of the canonical image
ROTATION_COUNT = 4
# The Gaussian sigmas, in pixels of the canonical image, by which a pool may be more blurred.
POOL_BLUR_SIGMAS = (0.0, 0.7, 1.0, 1.4, 2.0, 2.8)
BLUR_SAMPLE_SIZE = 32


class FeatureSimilarity:
    """An image's cosine with the nearest class prototype, in features centered on the pool's mean.

    Args:
        labeled: (labeled images, channels) features of images with objects.
        class_mask: (labeled images, classes), True where the image contains the class.
        pool: (pool images, channels) features that set the center. Do not score these images:
            centering biases their scores downward.

    Attributes:
        threshold: the labeled images' median leave-one-out similarity, which about half of all
            images with an object reach.
        lower_threshold: that median minus one standard error, by rank.
    """

    def __init__(self, labeled: Tensor, class_mask: Tensor, pool: Tensor) -> None:
        self._pool = pool
        vectors, weights = _center_features(labeled, pool), class_mask.float().T
        self._prototypes = F.normalize(weights @ vectors)
        held_out_scores = [
            (F.normalize((weights * is_distinct) @ vectors) @ vector).max()
            for vector, is_distinct in zip(vectors, _compute_distinct_mask(labeled, pool))
        ]
        sorted_scores, median_rank = (
            torch.stack(held_out_scores).sort().values,
            (len(labeled) - 1) / 2,
        )
        self.threshold = float(sorted_scores[int(median_rank)])
        self.lower_threshold = float(
            sorted_scores[max(int(median_rank - len(labeled) ** 0.5 / 2), 0)]
        )

    def __call__(self, features: Tensor) -> Tensor:
        """Return the (images,) similarities of (images, channels) `features`."""
        return (_center_features(features, self._pool) @ self._prototypes.T).amax(1)


def _center_features(features: Tensor, center_sample: Tensor) -> Tensor:
    return F.normalize(F.normalize(features) - F.normalize(center_sample).mean(0))


def _compute_distinct_mask(labeled: Tensor, center_sample: Tensor) -> Tensor:
    """Return an (images, images) mask that is False for an image itself and its near-duplicates."""
    vectors = _center_features(labeled, center_sample)
    return (vectors @ vectors.T < DUPLICATE_THRESHOLD).fill_diagonal_(False)


def _standardize_intensity(gray: np.ndarray) -> np.ndarray:
    return (gray - gray.mean()) * (CANONICAL_STD / (gray.std() + 1e-3)) + CANONICAL_MEAN


def _make_canonical_image(image: np.ndarray) -> np.ndarray:
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32)
    # When it enlarges, INTER_AREA repeats pixels, whose edges would count as fine detail.
    method = cv2.INTER_AREA if max(gray.shape) > CANONICAL_SIZE else cv2.INTER_LINEAR
    size = (CANONICAL_SIZE, CANONICAL_SIZE)
    return _standardize_intensity(cv2.resize(gray, size, interpolation=method))


def _blur_image(gray: np.ndarray, sigma: float) -> np.ndarray:
    return _standardize_intensity(cv2.GaussianBlur(gray, (0, 0), sigma)) if sigma else gray


def _compute_sharpness(gray: np.ndarray) -> float:
    """Return the log ratio of two octaves' amplitudes, which depends little on the content."""
    fine, coarse = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (1, 2))
    return float(np.log(((gray - fine).std() + 1e-3) / ((fine - coarse).std() + 1e-3)))


def estimate_pool_blur(labeled: Sequence[np.ndarray], pool: Sequence[np.ndarray]) -> float:
    """Return the sigma in `POOL_BLUR_SIGMAS` that gives `labeled` the median sharpness of `pool`.

    Both are canonical grayscale images.
    """
    if not (labeled and pool):
        return 0.0
    target = np.median([_compute_sharpness(gray) for gray in pool])
    differences = [
        np.median([_compute_sharpness(_blur_image(gray, sigma)) for gray in labeled]) - target
        for sigma in POOL_BLUR_SIGMAS
    ]
    return POOL_BLUR_SIGMAS[np.abs(differences).argmin()]


def _read_canonical_images(
    images: ImageSet, indices: np.ndarray, intensity_range: IntensityRange
) -> list[np.ndarray]:
    canonical_images = []
    for index in sorted(indices[:BLUR_SAMPLE_SIZE].tolist()):
        with suppress(UnreadableImageError):
            image = read_image(images.paths[index], intensity_range)
            canonical_images.append(_make_canonical_image(image))
    return canonical_images


def make_canonical_views(
    image: np.ndarray, is_reference: bool, blur_sigma: float = 0.0
) -> list[np.ndarray]:
    """Remove most of what depends on the camera: color, exposure, resolution and fine detail.

    Args:
        image: (height, width, 3) uint8 BGR pixels.
        is_reference: also return the views that `compute_pool_auc` needs of a labeled image.
        blur_sigma: of a blur that applies to all views; see `estimate_pool_blur`.

    Returns:
        (CANONICAL_SIZE, CANONICAL_SIZE, 3) uint8 images: the canonical view, and for a reference
        its rotations by 90, 180 and 270 degrees, a blurred copy and a noisy copy.
    """
    canonical = _blur_image(_make_canonical_image(image), blur_sigma)
    views = [canonical]
    if is_reference:
        views += [
            np.rot90(canonical, rotation_count) for rotation_count in range(1, ROTATION_COUNT)
        ]
        views.append(_blur_image(canonical, BLUR_SIGMA))
        views.append(canonical + np.random.default_rng(0).normal(0, NOISE_STD, canonical.shape))
    return [np.dstack([view.clip(0, 255).astype(np.uint8)] * 3) for view in views]


def compute_pool_auc(labeled: Tensor, class_mask: Tensor, pool: Tensor) -> float:
    """Estimate the probability that a pool image scores at least as high as a labeled image.

    The score is the cosine with the nearest prototype of any class and rotation. Features are not
    centered, since centering on the pool's mean amplifies a camera change as much as a change of
    content. Labeled images are scored leave-one-out, as they are, blurred and with noise.

    Args:
        labeled: (labeled images, views, channels) features of the reference views of
            `make_canonical_views`, for a random sample that includes images without objects.
        class_mask: (labeled images, classes), True where the image contains the class.
        pool: (pool images, channels) features of the canonical view.

    Returns:
        The highest of the three AUCs. It is about 0.5 or more if the pool has the same content.
    """
    vectors, weights = F.normalize(labeled, dim=-1), class_mask.float().T

    def compute_scores(queries: Tensor, weights: Tensor) -> Tensor:
        sums = torch.einsum('ci,ird->crd', weights, vectors[:, :ROTATION_COUNT])
        return (queries @ F.normalize(sums.flatten(0, 1)).T).amax(1)

    upright = vectors[:, [0, *range(ROTATION_COUNT, vectors.shape[1])]]
    # Centered on a distant pool, all labeled images would count as near-duplicates of each other.
    distinct_mask = _compute_distinct_mask(labeled[:, 0], labeled[:, 0])
    held_out_scores = [
        compute_scores(queries, weights * is_distinct)
        for queries, is_distinct in zip(upright, distinct_mask)
    ]
    pool_scores = compute_scores(F.normalize(pool), weights)
    is_higher = pool_scores[:, None, None] >= torch.stack(held_out_scores)
    return float(is_higher.float().mean((0, 1)).max())


@torch.no_grad()
def _extract_features(
    model: TeacherStudent,
    cfg: Config,
    images: ImageSet,
    indices: np.ndarray,
    reduce_features: Callable[[Tensor], Tensor] = lambda features: features,
    make_views: Callable[[np.ndarray], list[np.ndarray]] | None = None,
) -> tuple[np.ndarray, Tensor]:
    """Average the teacher backbone's last feature map for each image, sharded over the ranks.

    Args:
        reduce_features: applied to each batch of features, to bound memory.
        make_views: maps an image's BGR pixels to the images to use in its place.

    Returns:
        The `indices` of readable images with finite features, and their features: (images,
        channels), or (images, views, channels) with `make_views`. Identical on all ranks.
    """
    preprocessor = model.data_preprocessor
    device, scale = preprocessor.device, [min(side, MAX_IMAGE_SIDE) for side in cfg.data.scale]
    dtype = get_autocast_dtype(cfg.optim_wrapper, device)
    # Sorted, so that the tiles of one file are read together.
    shard = sorted(indices[get_rank() :: get_world_size()].tolist())
    rows: dict[int, np.ndarray] = {}
    num_workers = cfg.train_dataloader.get('num_workers', 0)
    # Unreadable images are ignored here: training reports those that it samples.
    batches = iter_inference_views(
        model, images.paths, scale, shard, 16, num_workers, lambda *_: None
    )
    with closing(batches):
        for view, batch in batches:
            if make_views is not None:
                samples = [
                    make_pipeline_input(pixels, scale)
                    for padded, (height, width) in zip(batch['pixels'].numpy(), batch['shapes'])
                    for pixels in make_views(padded[:height, :width])
                ]
                view = View.from_batch(collate_view(samples), preprocessor)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                features = model.teacher.backbone(view.images)[-1].float().mean((2, 3)).cpu()
            if make_views is not None:
                features = features.unflatten(0, (len(batch['indices']), -1))
            rows.update(zip(batch['indices'], reduce_features(features).numpy()))
    rows = {index: row for part in all_gather_object(rows) for index, row in part.items()}
    usable = [index for index in indices if index in rows and np.isfinite(rows[index]).all()]
    return np.array(usable, int), torch.from_numpy(np.array([rows[index] for index in usable]))


def _measure_pool_auc(
    model: TeacherStudent,
    cfg: Config,
    data: LoadedData,
    class_mask: Tensor,
    pool_sample: np.ndarray,
) -> float:
    """Run `compute_pool_auc` on `pool_sample` and a random sample of all labeled images."""
    sample = np.random.default_rng(0).permutation(len(data.labeled))[:LABELED_SAMPLE_SIZE]
    sigma = estimate_pool_blur(
        _read_canonical_images(data.labeled, sample, model.intensity_range),
        _read_canonical_images(data.unlabeled, pool_sample, model.intensity_range),
    )
    sample, labeled = _extract_features(
        model, cfg, data.labeled, sample, make_views=lambda x: make_canonical_views(x, True, sigma)
    )
    _, pool = _extract_features(
        model, cfg, data.unlabeled, pool_sample, make_views=lambda x: make_canonical_views(x, False)
    )
    return compute_pool_auc(labeled, class_mask[sample.tolist()], pool[:, 0])


def select_similar_images(
    model: TeacherStudent, data: LoadedData, cfg: Config, max_candidates: int
) -> np.ndarray | None:
    """Select the unlabeled images that probably contain an object, if those are rare.

    Args:
        model: a model whose teacher still has its pretrained backbone.
        data: the labeled images and the unlabeled pool.
        cfg: the run's config, with `screening.below`.
        max_candidates: the size of the random part of the pool to select from.

    Returns:
        Sorted indices into `data.unlabeled`, or None to keep the whole pool.
    """
    below = validate_number('screening.below', cfg.screening.get('below'), 0, 1)
    labeled, pool = data.labeled, data.unlabeled
    class_mask = torch.zeros(len(labeled), len(data.classes), dtype=torch.bool)
    class_mask[labeled.box_images[~labeled.crowd], labeled.labels[~labeled.crowd]] = True
    positives = np.flatnonzero(class_mask.any(1))
    generator = np.random.default_rng(0)
    order = generator.permutation(len(pool))[:max_candidates]
    model.teacher.eval()
    labeled_sample, labeled_features = _extract_features(
        model, cfg, labeled, generator.permutation(positives)[:LABELED_SAMPLE_SIZE]
    )
    pool_sample, pool_features = _extract_features(
        model, cfg, pool, order[: CENTER_SAMPLE_SIZE + TEST_SAMPLE_SIZE]
    )
    if len(labeled_sample) < MIN_LABELED_IMAGES or len(pool_sample) <= 2 * MIN_KEPT_IMAGES:
        print_log(
            f'Screening is skipped: it needs {MIN_LABELED_IMAGES} readable labeled images with '
            f'objects and over {2 * MIN_KEPT_IMAGES} unlabeled ones, but found '
            f'{len(labeled_sample)} and {len(pool_sample)}.',
            'current',
        )
        return None
    similarity = FeatureSimilarity(
        labeled_features, class_mask[labeled_sample], pool_features[:CENTER_SAMPLE_SIZE]
    )
    # The filters' quotas assume that this fraction of the pool contains an object.
    expected_fraction = len(positives) / len(labeled)
    is_similar = similarity(pool_features[CENTER_SAMPLE_SIZE:]) >= similarity.lower_threshold
    if (
        2 * is_similar.float().mean() >= below * expected_fraction
        or _measure_pool_auc(model, cfg, data, class_mask, pool_sample) >= CAMERA_CHANGE_AUC
    ):
        print_log('Screening keeps all the unlabeled images.', 'current')
        return None
    print_log(f'Screening {len(order):,} unlabeled images.', 'current')
    usable, scores = _extract_features(model, cfg, pool, order, similarity)
    similar_count = int((scores >= similarity.threshold).sum())
    kept_count = max(round(similar_count / expected_fraction), MIN_KEPT_IMAGES)
    return np.sort(usable[scores.argsort(descending=True, stable=True)[:kept_count].numpy()])


def hash_file_names(images: ImageSet) -> str:
    """Hash the base names only, so that a decision stays valid when the data is moved."""
    digest = hashlib.sha256()
    for path in images.paths:
        digest.update(os.fsencode(os.path.basename(path)) + b'/')
    return digest.hexdigest()


def screen_unlabeled_images(
    runner: 'SemiRunner', resume_from: Checkpoint | None, is_fine_tuned: bool
) -> dict[str, Any]:
    """Screen the pool, or reuse the decision in `resume_from` if its inputs are unchanged.

    Returns:
        The checkpoint's `screened` entry: the decision's inputs, and `kept`, the selected indices
        into the pool or None for all.
    """
    stored = resume_from.content.get('screened', {}) if resume_from else {}
    if is_fine_tuned or stored.get('is_fine_tuned'):
        # A `load_from` backbone may be overfitted to the labeled images, which biases the
        # similarity threshold.
        runner.logger.info('Screening is skipped: the run starts from load_from.')
        return dict(is_fine_tuned=True)
    data, sample_count = runner.data, runner.train_loop.dataloader.sampler.unlabeled_sample_count
    if (image_count := min(len(data.unlabeled), sample_count)) <= 2 * MIN_KEPT_IMAGES:
        runner.logger.info(
            f'Screening is skipped: it needs a run that samples over {2 * MIN_KEPT_IMAGES} '
            f'unlabeled images, not {image_count}.'
        )
        return stored  # No decision is stored, so the run is screened if it is extended.
    inputs: dict[str, Any] = dict(
        pool=hash_file_names(data.unlabeled),
        labeled=hash_file_names(data.labeled),
        below=runner.cfg.screening.get('below'),
        examined=min(len(data.unlabeled), max(sample_count, MIN_EXAMINED_IMAGES)),
    )
    if all(stored.get(key) == value for key, value in inputs.items()):
        return stored
    if resume_from is not None:
        with synchronize_errors():
            runner.model.init_weights()  # Similarity needs the pretrained features.
    kept = select_similar_images(runner.model, data, runner.cfg, inputs['examined'])
    return dict(inputs, kept=None if kept is None else torch.from_numpy(kept))


def apply_screening(pool: ImageSet, screened: Mapping[str, Any]) -> ImageSet:
    """Return the images that screening kept, or all of `pool` if it has changed since."""
    if screened.get('kept') is None or screened['pool'] != hash_file_names(pool):
        return pool
    return pool.select(screened['kept'].numpy())


def record_screening(runner: 'SemiRunner') -> None:
    """List the kept images in the run directory, and warn. The history gets each decision once."""
    file, pool = runner.run_directory.screened_file, runner.data.unlabeled
    if (kept := apply_screening(pool, runner.screened)) is pool:
        file.unlink(missing_ok=True)
        return
    with atomic_write(file) as listing:
        listing.write(os.fsencode(format_image_list(kept)))
    message = (
        f'Most unlabeled images are dissimilar to those with labeled objects: only the '
        f'{len(kept):,} most similar of {runner.screened["examined"]:,} are trained on; '
        f'{file.name} in the run directory lists them. That is expected if most contain none of '
        'the classes. If they are from another camera or location, label some of those, or pass '
        '--cfg-options screening=None.'
    )
    runner.logger.warning(message)
    if all(record['message'] != message for record in runner.run_directory.read_history('warning')):
        runner.warn(message, log=False)
