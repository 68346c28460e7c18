"""Reading annotation datasets and unlabeled images into image sets."""

from mmssod.data.formats.annotations import ParseResult
from mmssod.data.formats.reader import read_annotation_dataset, read_labeled
from mmssod.data.formats.unlabeled import read_unlabeled

__all__ = [
    'ParseResult',
    'read_annotation_dataset',
    'read_labeled',
    'read_unlabeled',
]
