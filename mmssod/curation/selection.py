"""Ordering unlabeled images by the expected value of their labels."""

from collections.abc import Callable, Iterator

import numpy as np

MIN_UNCERTAINTY_WEIGHT = 0.5  # the weight of a certain image, relative to the most uncertain one
# The probability that an image contains an unknown class, regardless of its predicted classes.
UNKNOWN_CLASS_PROBABILITY = 0.02
NEAR_DUPLICATE_SIMILARITY = 0.9
# With both at 1, too few images of a rare class are chosen, since they resemble each other.
INVERSE_FREQUENCY_EXPONENT, DIVERSITY_EXPONENT = 2, 0.5


def compute_uncertainty(scores: np.ndarray) -> float:
    """Return 1 if one of an image's (N,) detection scores is 0.5, falling to 0 at 0 and 1."""
    return float((4 * scores * (1 - scores)).max(initial=0))


def preselect_images(class_scores: np.ndarray, count: int) -> np.ndarray:
    """Return `count` sorted rows of (images, classes) scores: the top of each class, and a sample.

    The random half covers the detector's false negatives.
    """
    image_count, class_count = class_scores.shape
    is_selected = np.zeros(image_count, bool)
    for scores in class_scores.T:
        is_selected[np.argsort(-scores, kind='stable')[: count // 2 // class_count]] = True
    random_rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_selected))
    is_selected[random_rows[: count - is_selected.sum()]] = True
    return np.flatnonzero(is_selected)


def iter_selection(
    presence_scores: np.ndarray,
    uncertainties: np.ndarray,
    embeddings: np.ndarray,
    labeled_embeddings: np.ndarray,
    class_counts: np.ndarray,
    is_duplicate: Callable[[int], bool],
) -> Iterator[tuple[int, bool]]:
    """Greedily yield the image that maximizes class balance * uncertainty * diversity.

    Class balance weights each class's presence score by its inverse frequency in the labeled and
    yielded images. Diversity is the cosine distance to the nearest such image. Near-duplicates come
    last, and are not dropped, because every frame of a fixed camera is one.

    Args:
        presence_scores: (images, classes), the probability that an image contains a class.
        uncertainties: (images,) from `compute_uncertainty`.
        embeddings: (images, channels) unit vectors.
        labeled_embeddings: (labeled images, channels) unit vectors.
        class_counts: (classes,), the number of labeled images with each class.
        is_duplicate: Called once with an index that is about to be yielded; True skips the image.

    Yields:
        An image's index, and whether it is a near-duplicate.
    """
    counts, is_available = class_counts.astype(float), np.ones(len(presence_scores), bool)
    max_similarities = (embeddings @ labeled_embeddings.T).max(1, initial=0)
    uncertainty_weights = MIN_UNCERTAINTY_WEIGHT + (1 - MIN_UNCERTAINTY_WEIGHT) * uncertainties
    while is_available.any():
        class_weights = (1 + counts) ** -INVERSE_FREQUENCY_EXPONENT
        class_balance_scores = (
            presence_scores @ class_weights + UNKNOWN_CLASS_PROBABILITY * class_weights.mean()
        )
        diversity_scores = (1 - max_similarities).clip(0) ** DIVERSITY_EXPONENT
        is_distinct = is_available & (max_similarities < NEAR_DUPLICATE_SIMILARITY)
        rows = np.flatnonzero(is_distinct if is_distinct.any() else is_available)
        index = int(
            rows[(class_balance_scores * uncertainty_weights * diversity_scores)[rows].argmax()]
        )
        is_available[index] = False
        if not is_duplicate(index):
            yield index, not is_distinct[index]
            counts += presence_scores[index]
            max_similarities = np.maximum(max_similarities, embeddings @ embeddings[index])
