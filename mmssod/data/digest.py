"""Content hashes of annotations, to check whether two runs had the same labels."""

import hashlib
import os

import numpy as np

from mmssod.data.image_set import ImageSet

BOX_DECIMALS = 2  # Absorbs the rounding error of converting between annotation formats.


def compute_annotation_digest(images: ImageSet) -> str:
    """Return a SHA-256 of the class names and of each image's base name, size and boxes.

    It does not depend on the directory, the annotation format, or the order of images and boxes.
    """
    columns = (images.boxes.round(BOX_DECIMALS), images.labels, images.crowd, images.difficult)
    rows = np.column_stack(columns).astype('<f8') + 0.0  # Adding zero turns -0.0 into 0.0.
    rows = rows[np.lexsort((*rows.T, images.box_images))]
    image_digests = sorted(
        hashlib.sha256(
            ascii((os.path.basename(path), size)).encode() + rows[images.get_rows(index)].tobytes()
        ).digest()
        for index, (path, size) in enumerate(zip(images.paths, images.sizes.tolist()))
    )
    return hashlib.sha256(
        ascii(list(images.classes)).encode() + b''.join(image_digests)
    ).hexdigest()
