"""CVAT's own XML, for images and for video."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

from lxml import etree

from mmssod.data.files import open_limited
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ReaderOptions,
    parse_flag,
    parse_float,
)
from mmssod.data.formats.directory_cache import SourceTree
from mmssod.data.formats.geometry import Box, get_polygon_bounds, get_rotated_bounds
from mmssod.data.formats.image_finder import create_file_finder
from mmssod.data.formats.label_files import LabelFile, collect_annotations, report_skipped_shapes
from mmssod.data.formats.subsets import infer_split
from mmssod.data.formats.xml_files import PARSER_OPTIONS, create_syntax_error, read_root_tag
from mmssod.errors import UserError

_SHAPES = ('box', 'polygon', 'ellipse', 'mask')
_FRAME_NAME = re.compile(r'frame_(\d+)\.\w+', re.IGNORECASE)


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    return [
        subset
        for _, paths in tree.iter_files('.xml')
        for path in tree.select_dataset_files(paths)
        if read_root_tag(path) == 'annotations'
        for subset in _create_subsets(path, tree.get_relative_path(path), options)
    ]


def get_file_subsets(path: str, options: ReaderOptions) -> list[AnnotationSubset]:
    return _create_subsets(path, '', options)


def _create_subsets(
    path: str, relative_path: str, options: ReaderOptions
) -> list[AnnotationSubset]:
    """Return one subset for each split among the subsets of a project."""
    document = _Document(path)
    subsets = []
    for split in list(document.subset_names) or ['']:
        subset_names = ', '.join(sorted(document.subset_names[split] - {''}))
        name = (relative_path or path) + (f' ({subset_names})' if subset_names else '')
        read = partial(document.read_subset, split, options)
        directory = os.path.dirname(path)
        subsets.append(
            AnnotationSubset(
                name, split or infer_split(relative_path), directory, read, files=[path]
            )
        )
    return subsets


class _Document:
    """A parsed file. `images`, `subset_names` and `skipped_shapes` are keyed by split."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.classes: dict[str, None] = {}  # an ordered set
        self.images: dict[str, dict[str, LabelFile]] = defaultdict(dict)
        self.subset_names: dict[str, set[str]] = defaultdict(set)
        self.skipped_shapes: dict[str, Counter[str]] = defaultdict(Counter)
        self.video_size: tuple[str | None, str | None] = (None, None)
        self.video_count = 0
        self.is_video = False
        self.frame_range = (parse_float(None), parse_float(None))
        parser_by_tag = {
            'meta': self._parse_meta,
            'image': self._parse_image,
            'track': self._parse_track,
        }
        try:
            with open_limited(path) as file:
                for _, element in etree.iterparse(file, tag=list(parser_by_tag), **PARSER_OPTIONS):
                    parser_by_tag[element.tag](element)
                    element.clear()
        except etree.XMLSyntaxError as error:
            raise create_syntax_error(path, error) from None

    def read_subset(self, split: str, options: ReaderOptions) -> Annotations:
        names, entries = list(self.images[split]), list(self.images[split].values())
        paths = create_file_finder(self.path, options).find_distinct(names, self.path)
        negatives = self._find_empty_frames(paths, options) if self.is_video else []
        entries += [LabelFile(path, (0, 0), [], []) for path in negatives]
        return replace(
            collect_annotations(((self.path, entry) for entry in entries), list(self.classes)),
            paths=paths + negatives,
            problems=report_skipped_shapes(self.path, self.skipped_shapes[split]),
        )

    def _find_empty_frames(self, annotated_paths: list[str], options: ReaderOptions) -> list[str]:
        """Return the exported frames of a video that no track covers: its negatives."""
        start, stop = self.frame_range  # NaN if undeclared
        annotated_path_set, paths = set(annotated_paths), []
        for directory in dict.fromkeys(map(os.path.dirname, annotated_paths)):
            listing = options.directory_cache.get_listing(directory)
            for match in filter(None, map(_FRAME_NAME.fullmatch, listing.image_names)):
                is_out_of_range = int(match[1]) < start or int(match[1]) > stop
                if not is_out_of_range and listing.prefix + match[0] not in annotated_path_set:
                    paths.append(listing.prefix + match[0])
        return paths

    def _parse_meta(self, meta: etree._Element) -> None:
        for label in meta.iterfind('.//labels/label'):
            if label.findtext('type') != 'tag' and not label.findtext('parent'):
                self.classes.setdefault(label.findtext('name', '').strip())
        self.video_size = (
            meta.findtext('.//original_size/width'),
            meta.findtext('.//original_size/height'),
        )
        self.frame_range = (
            parse_float(meta.findtext('.//start_frame')),
            parse_float(meta.findtext('.//stop_frame')),
        )
        self.video_count = len(meta.findall('.//tasks/task'))

    def _register_subset(self, element: etree._Element) -> str:
        """Record the subset of an <image> or <track>, and return its split."""
        split = infer_split(element.get('subset', ''))
        self.subset_names[split].add(element.get('subset', ''))
        return split

    def _add_image(self, split: str, name: str, width: str | None, height: str | None) -> LabelFile:
        size = parse_float(width), parse_float(height)
        return self.images[split].setdefault(name, LabelFile(name, size, [], []))

    def _parse_image(self, image: etree._Element) -> None:
        if not image.get('name'):
            raise UserError(f'{self.path}, line {image.sourceline}: an image has no name; add it.')
        # A project keeps each subset's images in a directory of that name.
        split, name = (
            self._register_subset(image),
            posixpath.join(image.get('subset', ''), image.get('name')),
        )
        entry = self._add_image(split, name, image.get('width'), image.get('height'))
        for shape in image.iterchildren(etree.Element):
            self._parse_shape(split, entry, shape, shape.get('label', ''))

    def _parse_track(self, track: etree._Element) -> None:
        if self.video_count > 1:
            raise UserError(f"{self.path} contains several videos; export it as 'CVAT for images'.")
        split = self._register_subset(track)
        self.is_video = True
        for shape in track.iterchildren(etree.Element):
            if not parse_flag(shape.get('outside')):
                name = f'frame_{shape.get("frame", "").zfill(6)}'
                entry = self._add_image(split, name, *self.video_size)
                self._parse_shape(split, entry, shape, track.get('label', ''))

    def _parse_shape(self, split: str, entry: LabelFile, shape: etree._Element, name: str) -> None:
        if shape.tag not in _SHAPES:
            self.skipped_shapes[split][f'<{shape.tag}>'] += 1
            return
        try:
            box = _parse_box(shape)
        except (TypeError, ValueError):
            box = None
        if box is None or not name.strip():
            raise UserError(
                f'{self.path}, line {shape.sourceline}: a <{shape.tag}> lacks its label or a '
                'number among its coordinates; fix or remove it.'
            )
        flags = {item.get('name', '').lower() for item in shape if parse_flag(item.text)}
        entry.class_names.append(name if name in self.classes else self._register_class(name))
        entry.values.extend((*box, 'difficult' in flags, 'iscrowd' in flags or 'is_crowd' in flags))

    def _register_class(self, name: str) -> str:
        """Return the declared class that differs from `name` only by case, or declare `name`."""
        name = name.strip()
        matches = [
            known_name for known_name in self.classes if known_name.casefold() == name.casefold()
        ]
        self.classes.setdefault(name := matches[0] if len(matches) == 1 else name)
        return name


def _parse_box(shape: etree._Element) -> Box:
    get, tag = shape.get, shape.tag
    if tag == 'polygon':
        return get_polygon_bounds(
            [float(item) for item in get('points', '').replace(';', ',').split(',')]
        )
    if tag == 'mask':
        left, top = float(get('left')), float(get('top'))
        return left, top, left + float(get('width')), top + float(get('height'))
    degrees = float(get('rotation') or 0)
    if tag == 'ellipse':
        x, y, rx, ry = (float(get(name)) for name in ('cx', 'cy', 'rx', 'ry'))
        return get_rotated_bounds((x - rx, y - ry, x + rx, y + ry), degrees, ellipse=True)
    box = float(get('xtl')), float(get('ytl')), float(get('xbr')), float(get('ybr'))
    return get_rotated_bounds(box, degrees)
