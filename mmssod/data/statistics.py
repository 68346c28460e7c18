"""The dataset statistics that `mmssod check` reports, and their text format."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmssod.data.formats.annotations import ParseResult
from mmssod.data.formats.validation import make_unreadable_issue
from mmssod.data.image_set import ImageSet
from mmssod.data.images import find_unreadable_images
from mmssod.data.label_checks import find_annotation_issues
from mmssod.data.problems import DataIssue

_TITLES = {'labeled': 'Labeled', 'val': 'Validation', 'unlabeled': 'Unlabeled'}
_MAX_SHOWN_PROBLEMS = 50


def compute_statistics(
    parts: Mapping[str, ParseResult], problems: Sequence[DataIssue] = ()
) -> dict[str, Any]:
    """Return counts and sizes for each part ('labeled', 'val', 'unlabeled'), and all problems."""
    summary: dict[str, Any] = {}
    all_problems = list(problems)
    sizes, unreadable_counts = {}, {}
    for part, result in parts.items():
        images = result.images
        summary[part] = {'images': len(images)}
        if part != 'unlabeled':
            counts = np.bincount(images.labels).tolist()
            summary[part].update(
                boxes=len(images.boxes),
                dropped=result.dropped,
                boxes_per_class={name: n for name, n in zip(images.classes, counts) if n},
            )
            sizes[part] = _compute_size_statistics(images)
        unverified = images.select(result.unverified)
        unreadable_problems = [
            make_unreadable_issue(*failure) for failure in find_unreadable_images(unverified)
        ]
        unreadable_counts[part] = len(unreadable_problems)
        all_problems = unreadable_problems + all_problems + result.problems
    all_problems += find_annotation_issues([parts[part].images for part in sizes])
    return {
        **summary,
        'classes': list(parts['labeled'].images.classes),
        'sizes': sizes,
        'unreadable': unreadable_counts,
        'problems': [problem._asdict() for problem in dict.fromkeys(all_problems)],
    }


def _compute_size_statistics(images: ImageSet) -> dict[str, Any]:
    def compute_percentiles(dimensions: np.ndarray) -> list[list[float]]:
        return (
            np.percentile(dimensions, [0, 50, 100], axis=0).round(1).tolist()
            if len(dimensions)
            else []
        )

    extents = images.boxes[:, 2:] - images.boxes[:, :2]
    area_counts = np.bincount(np.digitize(images.areas, [32**2, 96**2]), minlength=3).tolist()
    return {
        'images': compute_percentiles(images.sizes[images.sizes.all(1)]),
        'boxes': compute_percentiles(extents),
        **dict(zip(('small', 'medium', 'large'), area_counts)),
        'crowd': int(images.crowd.sum()),
        'difficult': int(images.difficult.sum()),
        'images_without_boxes': int((np.diff(images.offsets) == 0).sum()),
    }


def format_statistics(summary: Mapping[str, Any]) -> str:
    # Escape control characters, so that a class or file name cannot inject terminal sequences.
    return '\n'.join(
        ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        for line in _iter_lines(summary)
    )


def _iter_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    for part, sizes in summary['sizes'].items():
        counts = summary[part]
        yield (
            f'{_TITLES[part]}: {counts["images"]:,} images ({sizes["images_without_boxes"]:,} '
            f'without objects), {counts["boxes"]:,} boxes ({sizes["crowd"]:,} crowd, '
            f'{sizes["difficult"]:,} difficult), {counts["dropped"]:,} empty boxes dropped'
        )
        for kind in ('images', 'boxes'):
            if sizes[kind]:
                minimum, median, maximum = (
                    f'{width:.0f}x{height:.0f}' for width, height in sizes[kind]
                )
                yield f'  {kind:<6}  from {minimum} to {maximum}, median {median}'
        yield (
            f'  areas   {sizes["small"]:,} small, {sizes["medium"]:,} medium, '
            f'{sizes["large"]:,} large (divided at 32x32 and 96x96)'
        )
    if 'unlabeled' in summary:
        yield f'{_TITLES["unlabeled"]}: {summary["unlabeled"]["images"]:,} images'

    yield ''
    parts = list(summary['sizes'])
    yield ''.join(f'{_TITLES[part]:>10}  ' for part in parts) + 'Class'
    columns = [summary[part]['boxes_per_class'] for part in parts]
    for name in dict.fromkeys([*summary['classes'], *columns[-1]]):
        yield ''.join(f'{column.get(name, 0):>10,}  ' for column in columns) + name

    yield ''
    problems = summary['problems']
    yield f'Problems ({len(problems):,}):' if problems else 'No problems.'
    for problem in problems[:_MAX_SHOWN_PROBLEMS]:
        yield f'  {DataIssue(**problem)}'
    if len(problems) > _MAX_SHOWN_PROBLEMS:
        yield f'  ... and {len(problems) - _MAX_SHOWN_PROBLEMS:,} more; --json lists them all.'
