"""Reading unlabeled images from a directory or a list of any length, without opening them."""

import os
from collections.abc import Iterator
from itertools import chain, filterfalse

import numpy as np

from mmssod.data.files import PathLike, walk_directory
from mmssod.data.formats import coco, voc
from mmssod.data.formats.annotations import ReaderOptions, to_integer_sizes
from mmssod.data.formats.image_finder import (
    ImageFinder,
    create_file_finder,
    resolve_existing_path,
    resolve_image_directory,
)
from mmssod.data.formats.list_files import iter_line_batches
from mmssod.data.formats.subsets import get_image_directory_names
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.images import IMAGE_SUFFIXES, is_image_name
from mmssod.data.video import VIDEO_SUFFIXES, is_video_name
from mmssod.errors import UserError

# In a larger list, names are not resolved one by one: a rule inferred from a sample applies to all.
_MAX_SEARCHED_BYTES = 2**21


def read_unlabeled(
    path: PathLike, images: PathLike | None = None, videos: list[str] | None = None
) -> ImageSet:
    """Read the paths of unlabeled images.

    Args:
        path: A directory tree, a text list, a VOC list, a COCO file, one image or one video.
        images: The directory to which a list's names are relative, if it cannot be inferred.
        videos: If given, the source's video files are appended to it, and count as content.
    """
    path, options = resolve_existing_path(path), ReaderOptions(resolve_image_directory(images))
    sizes = ids = None
    video_paths: list[str] = []
    if os.path.isdir(path):
        paths = PackedPaths(chain.from_iterable(_iter_directory_batches(path, video_paths)))
    elif is_image_name(path):
        paths = PackedPaths([path])
    elif is_video_name(path):
        paths, video_paths = PackedPaths(), [path]
    elif path.lower().endswith('.json'):
        paths, sizes, ids = _read_coco_images(path, options)
    else:
        paths = PackedPaths(chain.from_iterable(_iter_list_batches(path, options, video_paths)))
    if not len(paths) and (videos is None or not video_paths):
        suffixes = IMAGE_SUFFIXES if videos is None else (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
        raise UserError(
            f'There are no images in {path}; give a directory or a list of files that end in '
            f'{", ".join(suffixes)}.'
        )
    if videos is not None:
        videos += video_paths
    return make_unlabeled_set(paths, sizes, ids)


def make_unlabeled_set(
    paths: PackedPaths | None = None, sizes: np.ndarray | None = None, ids: np.ndarray | None = None
) -> ImageSet:
    """Return a set without boxes. By default it is empty, with unknown sizes and ids from 0."""
    paths = paths or PackedPaths()
    return ImageSet(
        paths,
        np.zeros((len(paths), 2), np.int32) if sizes is None else sizes,
        np.arange(len(paths)) if ids is None else ids,
        np.zeros(len(paths) + 1, np.int64),
    )


def _iter_directory_batches(root: str, video_paths: list[str]) -> Iterator[list[str]]:
    for directory, names in walk_directory(root):
        prefix = os.path.join(directory, '')
        video_paths += [prefix + name for name in names if is_video_name(name)]
        while names:  # releasing the names once they are packed lowers the peak memory
            yield [prefix + name for name in names[:65536] if is_image_name(name)]
            del names[:65536]


def _iter_list_batches(
    path: str, options: ReaderOptions, video_paths: list[str]
) -> Iterator[list[str]]:
    finder = ImageFinder(voc.get_list_root(path), options, get_image_directory_names(path))
    is_small = os.path.getsize(path) <= _MAX_SEARCHED_BYTES
    for lines in iter_line_batches(path):
        lines = voc.parse_list_names([line for line in lines if not line.startswith('# ')])
        if video_names := list(filter(is_video_name, lines)):
            video_paths += [_resolve_video_path(name, path, options) for name in video_names]
            lines = list(filterfalse(is_video_name, lines))
        names = list(filter(is_image_name, lines))
        has_stems = len(names) * 2 < len(lines)  # mostly names without a suffix, as in VOC lists
        if not (is_small or has_stems):
            yield finder.find_unchecked(names)
            continue
        # Drop headings and non-image files. Keep a missing image, so that it is reported.
        yield [
            image_path
            for line, image_path in zip(lines, finder.find(lines))
            if is_image_name(image_path)
            or (has_stems and not os.path.splitext(line)[1][1:].isalpha())
        ]


def _resolve_video_path(name: str, list_path: str, options: ReaderOptions) -> str:
    """Resolve `name` in the `images` directory, beside the list, or in the working directory."""
    directories = (options.images or os.path.dirname(list_path), '.')
    paths = [os.path.abspath(os.path.join(directory, name)) for directory in directories]
    return next(filter(os.path.isfile, paths), paths[0])


def _read_coco_images(
    path: str, options: ReaderOptions
) -> tuple[PackedPaths, np.ndarray | None, np.ndarray | None]:
    finder = create_file_finder(path, options)
    find = finder.find if os.path.getsize(path) <= _MAX_SEARCHED_BYTES else finder.find_unchecked
    sizes, ids = [], []

    def iter_path_batches() -> Iterator[list[str]]:
        for batch in coco.iter_image_batches(path):
            sizes.append(to_integer_sizes(coco.get_image_sizes(batch)))
            ids.append(coco.to_integer_ids([image.id for image in batch]))
            yield find(coco.get_file_names(batch, path))

    paths = PackedPaths(chain.from_iterable(iter_path_batches()))
    if not sizes:
        return paths, None, None
    integer_ids = [image_id for image_id in ids if image_id is not None]
    all_ids = np.concatenate(integer_ids) if len(integer_ids) == len(ids) else None
    return paths, np.concatenate(sizes), coco.get_ids_if_unique(all_ids)
