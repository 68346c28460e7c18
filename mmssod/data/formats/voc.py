"""VOC XML, one file per image, as PASCAL, labelImg, CVAT, Label Studio and Roboflow write it."""

import math
import os
import re
import threading
from functools import partial
from pathlib import PurePath

import numpy as np
from lxml import etree

from mmssod.data.files import read_small_file, walk_directory
from mmssod.data.formats.annotations import (
    Annotations,
    AnnotationSubset,
    ReaderOptions,
    parse_flag,
    parse_float,
)
from mmssod.data.formats.directory_cache import (
    SourceTree,
    get_image_stem,
    normalize_name,
    resolve_child,
)
from mmssod.data.formats.geometry import Box, get_polygon_bounds, get_rotated_bounds
from mmssod.data.formats.image_finder import ImageFinder
from mmssod.data.formats.label_files import LabelFile, read_label_files
from mmssod.data.formats.list_files import read_list_entries
from mmssod.data.formats.subsets import infer_split
from mmssod.data.formats.xml_files import PARSER_OPTIONS, create_syntax_error, read_root_tag
from mmssod.data.problems import DataIssue, format_truncated_list
from mmssod.errors import UserError

_EDGES = ('xmin', 'ymin', 'xmax', 'ymax')
_thread_state = threading.local()

_CLASS_LIST_LINE = re.compile(r'(.+?)\s+(-1|0|1)')


def parse_voc_file(path: str) -> LabelFile | None:
    """Return the contents of `path`, or None if its root element is not <annotation>."""
    if not hasattr(_thread_state, 'parser'):
        _thread_state.parser = etree.XMLParser(**PARSER_OPTIONS)
    try:
        root = etree.fromstring(read_small_file(path).lstrip(), _thread_state.parser)
    except etree.XMLSyntaxError as error:
        raise create_syntax_error(path, error) from None
    if root.tag != 'annotation':  # a namespace, uppercase tags, or another schema
        for element in root.iter(etree.Element):
            element.tag = element.tag.rpartition('}')[2].lower()
    return _parse_annotation(root, path) if root.tag == 'annotation' else None


def _get_child_texts(element: etree._Element) -> dict[str, str]:
    return {str(child.tag).lower(): child.text or '' for child in element}


def _parse_annotation(root: etree._Element, path: str) -> LabelFile:
    image_name, size, names, values, is_one_based = '', {}, [], [], False
    for element in root:
        tag = str(element.tag).lower()
        if tag == 'object':
            name, row = _parse_object(element, path)
            names.append(name)
            values += row
        elif tag == 'size':
            size = _get_child_texts(element)
        elif tag == 'filename':
            image_name = (element.text or '').strip()
        elif tag == 'source':
            is_one_based = _get_child_texts(element).get('database', '').startswith('The VOC20')
    if is_one_based:  # PASCAL's coordinates are 1-based and inclusive; annotation tools' are not
        for start in range(0, len(values), 6):
            values[start] -= 1
            values[start + 1] -= 1
    width, height = parse_float(size.get('width')), parse_float(size.get('height'))
    return LabelFile(image_name, (width, height), names, values)


def _parse_object(element: etree._Element, path: str) -> tuple[str, list[float]]:
    fields = {child.tag: child for child in element}  # direct children only: no <part> boxes
    if 'bndbox' not in fields or 'name' not in fields:
        fields = {str(tag).lower(): child for tag, child in fields.items()}
    name = (fields['name'].text or '').strip() if 'name' in fields else ''
    if not name:
        raise UserError(f'{path}, line {element.sourceline}: an object has no <name>; add one.')
    try:
        box = _parse_box(fields)
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{path}, line {element.sourceline}: the '{name}' needs a <bndbox> with a number in "
            'each of xmin, ymin, xmax and ymax; fix or remove it.'
        ) from None
    attributes = {flag: fields[flag].text for flag in ('difficult', 'iscrowd') if flag in fields}
    if 'attributes' in fields:  # written by CVAT
        for attribute in fields['attributes']:
            attributes[attribute.findtext('name', '').lower()] = attribute.findtext('value')
        box = get_rotated_bounds(box, parse_float(attributes.get('rotation')))
    is_crowd = parse_flag(attributes.get('iscrowd')) or parse_flag(attributes.get('is_crowd'))
    return name, [*box, parse_flag(attributes.get('difficult')), is_crowd]


def _parse_box(fields: dict[str, etree._Element]) -> Box:
    if 'bndbox' in fields:
        texts = _get_child_texts(fields['bndbox'])
        x1, y1, x2, y2 = [float(texts[edge].replace(',', '.')) for edge in _EDGES]
        return x1, y1, x2, y2
    if 'robndbox' in fields:  # written by roLabelImg, with the angle in radians
        texts = _get_child_texts(fields['robndbox'])
        x, y, width, height, angle = (float(texts[key]) for key in ('cx', 'cy', 'w', 'h', 'angle'))
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return get_rotated_bounds(box, math.degrees(angle))
    leaves = [item for item in fields['polygon'].iter() if not len(item)]
    return get_polygon_bounds([float(leaf.text) for leaf in leaves])


def find_subsets(tree: SourceTree, options: ReaderOptions) -> list[AnnotationSubset]:
    """Return a subset for each ImageSets list, and for each XML directory that none covers."""
    files_by_directory = {}
    for directory, paths in tree.iter_files('.xml'):
        tags = {path: read_root_tag(path) for path in tree.select_dataset_files(paths)}
        paths = [path for path in paths if tags.get(path) != 'annotations']  # CVAT's root tag
        if any(tags.get(path, 'annotation') == 'annotation' for path in paths):
            files_by_directory[directory] = paths

    subsets, listed_directories = [], set()
    for directory, paths in tree.iter_files('.txt'):
        if files_by_directory and directory.lower().endswith(os.path.join('imagesets', 'main')):
            label_directory = resolve_child(get_list_root(paths[0]), 'Annotations')
            for path in _select_split_lists(paths) if label_directory else ():
                name, read = tree.get_relative_path(path), partial(_read_list, path, options)
                subsets.append(
                    AnnotationSubset(name, infer_split(name), directory, read, 'declared', paths)
                )
                listed_directories.add(label_directory)
    for directory, paths in files_by_directory.items():
        if listed_directories.isdisjoint(map(str, PurePath(directory, '_').parents)):
            name = tree.get_relative_path(directory)
            read = partial(read_label_files, parse_voc_file, paths, options)
            subsets.append(AnnotationSubset(name, infer_split(name), directory, read, 'directory'))
    return subsets


def read_file(path: str, options: ReaderOptions) -> Annotations:
    if _is_xml_name(path):
        return read_label_files(parse_voc_file, [path], options)
    return _read_list(path, options)


def is_voc_list(path: str) -> bool:
    """Return whether the text file `path` lists images that have VOC files."""
    directory = resolve_child(get_list_root(path), 'Annotations')
    in_image_sets = get_list_root(path) != os.path.dirname(path)
    return in_image_sets or bool(directory and any(map(_is_xml_name, os.listdir(directory))))


def get_list_root(path: str) -> str:
    """Return the directory that contains `ImageSets`, or else the directory of the list."""
    match = re.match(r'(.*)[\\/]ImageSets[\\/]', path, re.IGNORECASE)
    return match[1] if match else os.path.dirname(path)


def parse_list_names(lines: list[str]) -> list[str]:
    """Remove the second column (-1, 0 or 1) from the lines of a per-class list."""
    if not all(map(_CLASS_LIST_LINE.fullmatch, lines)) or not any('-1' in line for line in lines):
        return lines
    return [line.rsplit(None, 1)[0] for line in lines]


def _is_xml_name(name: str) -> bool:
    return name[-4:].lower() == '.xml'


def _read_list(path: str, options: ReaderOptions) -> Annotations:
    label_directory = resolve_child(get_list_root(path), 'Annotations')
    if label_directory is None:
        raise UserError(f'There is no Annotations directory in {get_list_root(path)} for {path}.')
    file_by_key = {
        file[len(label_directory) + 1 : -4].replace('\\', '/'): file
        for directory, names in walk_directory(label_directory)
        for file in (os.path.join(directory, name) for name in names if _is_xml_name(name))
    }
    file_by_key = {normalize_name(key): file for key, file in file_by_key.items()} | file_by_key
    files, negatives = [], []
    for name in dict.fromkeys(parse_list_names(read_list_entries(path))):
        key = get_image_stem(name.replace('\\', '/')).removesuffix('.xml')
        keys = (key, normalize_name(key), normalize_name(key.rpartition('/')[2]))
        if file := next((file_by_key[key] for key in keys if key in file_by_key), None):
            files.append(file)
        else:
            negatives.append(name)
    if negatives and not files:
        raise UserError(f'No entry of {path} has an XML file in {label_directory}; restore them.')
    annotations = read_label_files(parse_voc_file, list(dict.fromkeys(files)), options)
    if negatives:
        annotations.paths += ImageFinder(label_directory, options).find(negatives)
        annotations.sources = [*annotations.sources, *[path] * len(negatives)]
        sizes = np.reshape(annotations.sizes, (-1, 2))
        annotations.sizes = np.concatenate([sizes, np.zeros((len(negatives), 2))])
        message = (
            f'lists {format_truncated_list(negatives)} without an XML file; taken as having no '
            'objects'
        )
        annotations.problems.append(DataIssue(path, message))
    return annotations


def _select_split_lists(paths: list[str]) -> list[str]:
    """Exclude empty lists, per-class lists (cat_train.txt) and the union of two other lists."""
    path_by_stem = {os.path.basename(path)[:-4].lower(): path for path in paths}
    suffixes = tuple(f'_{stem}' for stem in path_by_stem)
    stems = [
        stem
        for stem, path in path_by_stem.items()
        if not stem.endswith(suffixes) and read_list_entries(path)
    ]
    if 'trainval' in stems and 'train' in stems:
        stems.remove('trainval')
    elif 'trainval' in stems:
        stems = [stem for stem in stems if infer_split(stem) != 'val']
    return [path_by_stem[stem] for stem in stems]
