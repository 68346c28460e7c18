"""Writing predictions as labels that annotation tools import, one image at a time."""

import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TextIO
from urllib.parse import quote
from xml.sax.saxutils import escape
from zipfile import ZipFile

import numpy as np
import yaml
from PIL import Image

from mmssod.data.detections import Detections
from mmssod.data.files import PathLike, read_head
from mmssod.data.manifest import find_first_change, write_manifest
from mmssod.errors import UserError, attach_filename
from mmssod.utils.validation import validate_choice

Size = tuple[int, int]
FRAME_JPEG_QUALITY = 95
# A file's first line holds the checksum of the remaining lines, to detect later edits.
_CHECKSUM_PLACEHOLDER = '0' * 8
_COCO_HEADER = f'{{"info": {{"description": "Predictions by mmssod, {_CHECKSUM_PLACEHOLDER}"}},\n'
RANKING_HEADER = (
    f'# Images by mmssod predict, those most worth labelling first, {_CHECKSUM_PLACEHOLDER}\n'
)
# Not representable in XML or in a UTF-8 file with one name per line.
_INVALID_CHARACTERS = re.compile('[\x00-\x1f\x85\u2028\u2029\ud800-\udfff\ufffe\uffff]')


def escape_path(path: PathLike) -> str:
    """Percent-encode a path's control characters and the bytes that are not valid UTF-8."""
    return _INVALID_CHARACTERS.sub(lambda match: quote(os.fsencode(match[0])), os.fspath(path))


class Frame(Protocol):
    """The attributes of a video frame that writers read."""

    @property
    def index(self) -> int: ...
    @property
    def timestamp(self) -> float: ...
    @property
    def image(self) -> np.ndarray: ...


class Writer:
    """Writes into the staging path `output`, which `open_writer` renames to `destination`.

    Attributes:
        frame: During `write`, the video frame; None for an image file.
        frame_fields: During `write`, the frame's `video`, `frame_index` and `timestamp`, or empty.
    """

    frame: Frame | None = None
    frame_fields: dict[str, Any]

    def __init__(
        self,
        output: Path,
        destination: Path,
        classes: Sequence[str],
        image_root: Path,
        files: ExitStack,
    ) -> None:
        self.output, self.destination = output, destination
        self.classes, self.image_root = list(classes), image_root
        self._files = files
        self.start()

    def add(
        self, path: PathLike, size: Size, detections: Detections, frame: Frame | None = None
    ) -> None:
        """Add an image. Boxes and polygons are clipped, and empty boxes dropped.

        Args:
            path: The image file, or the video file of `frame`.
            size: The width and height.
            detections: The boxes, in pixels.
            frame: Frame 7 of `clip.mp4` is written under the name `clip.mp4_000007.jpg`.
        """
        image = Path(os.path.abspath(path))
        if image.is_relative_to(self.destination):
            raise UserError(
                f'The input {path} is inside the output {self.destination}, which would be '
                'replaced: choose another output path.'
            )
        is_under_root = image.is_relative_to(self.image_root) and image != self.image_root
        name = PurePosixPath(
            *image.relative_to(self.image_root if is_under_root else image.anchor).parts
        )
        self.frame, self.frame_fields = frame, {}
        if frame is not None:
            self.frame_fields = dict(
                video=escape_path(name),
                frame_index=int(frame.index),
                timestamp=round(float(frame.timestamp), 6),
            )
            name = name.with_name(f'{name.name}_{frame.index:06d}.jpg')
        width, height = map(int, size)
        if detections.polygons is not None:
            polygons = np.empty(len(detections), object)
            for row, points in enumerate(detections.polygons):
                polygons[row] = np.clip(np.asarray(points, float), 0, (width, height)).round(2)
            detections = replace(detections, polygons=polygons)
        boxes = np.clip(np.asarray(detections.boxes, float), 0, (width, height) * 2).round(2)
        keep_mask = (boxes[:, 2:] > boxes[:, :2]).all(1)
        with attach_filename(self.destination):
            self.write(
                image, name, (width, height), boxes[keep_mask].tolist(), detections[keep_mask]
            )

    def start(self) -> None:
        raise NotImplementedError

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def _open(self, path: Path) -> TextIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        return self._files.enter_context(path.open('w+', encoding='utf-8', newline='\n'))


class _CocoWriter(Writer):
    def start(self) -> None:
        self._images = self._open(self.output)
        self._annotations = self._open(self.output.with_suffix('.annotations'))
        self._image_count = self._box_count = 0
        categories = [
            dict(id=index, name=name, supercategory='')
            for index, name in enumerate(self.classes, 1)
        ]
        self._images.write(f'{_COCO_HEADER}"categories": {json.dumps(categories)},\n"images": [')

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        self._image_count += 1
        entry = dict(
            id=self._image_count, file_name=escape_path(name), width=size[0], height=size[1]
        )
        _append_entry(self._images, entry | self.frame_fields)
        scores, labels = _round_values(detections.scores), detections.labels.tolist()
        sigmas = None if detections.sigmas is None else _round_values(detections.sigmas)
        for row, (x1, y1, x2, y2) in enumerate(boxes):
            self._box_count += 1
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            points = None if detections.polygons is None else detections.polygons[row]
            entry = dict(
                id=self._box_count,
                image_id=self._image_count,
                category_id=labels[row] + 1,
                bbox=[x1, y1, width, height],
                area=round(width * height if points is None else _compute_area(points), 4),
                iscrowd=0,
                segmentation=[] if points is None else [points.ravel().tolist()],
                score=scores[row],
            )
            _append_entry(
                self._annotations, entry if sigmas is None else dict(entry, sigmas=sigmas[row])
            )

    def finish(self) -> None:
        self._images.write('],\n"annotations": [')
        self._annotations.seek(0)
        shutil.copyfileobj(self._annotations, self._images)
        self._images.write(']}\n')


def _append_entry(file: TextIO, entry: dict[str, Any]) -> None:
    file.write(f'{"" if entry["id"] == 1 else ","}\n{json.dumps(entry)}')


def _compute_area(points: np.ndarray) -> float:
    """Return the area of a polygon of (N, 2) points, by the shoelace formula."""
    x, y = points.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _round_values(values: np.ndarray) -> list:
    return np.asarray(values, float).round(5).tolist()


def _get_symlink_target(image: Path, link_directory: Path) -> str:
    """Return a path to `image` that stays valid when a parent of both is moved or copied.

    If they share only the filesystem root, they cannot move together, so the path is absolute.
    """

    def count_common_components(path: Path) -> int:
        return len(Path(os.path.commonpath([path, link_directory])).parts)

    # `link_directory` is resolved, while `image` may reach the same project through a symlink.
    image = max(image, image.parent.resolve() / image.name, key=count_common_components)
    return (
        os.path.relpath(image, link_directory) if count_common_components(image) > 1 else str(image)
    )


class _DirectoryWriter(Writer):
    """Writes a label file and a symlink for each image, mirroring the input subdirectories.

    A video frame is saved as a JPEG, and has a line in `frames.jsonl`.
    """

    labels: str
    suffix: str
    images = 'images'  # not JPEGImages: Datumaro rejects symlinks there

    def _add_files(self, image: Path, name: PurePosixPath) -> tuple[PurePosixPath, Path]:
        """Link the image, and return the symlink's name and the label file's path."""
        name = PurePosixPath(_INVALID_CHARACTERS.sub('_', str(name)))
        # a.jpg and a.png would share a label file, so the second becomes a_png.png.
        while (label_path := self.output / self.labels / name.with_suffix(self.suffix)).exists():
            name = name.with_stem(f'{name.stem}_{name.suffix[1:]}')
        link_path = self.output / self.images / name
        for directory in (label_path.parent, link_path.parent):
            directory.mkdir(parents=True, exist_ok=True)
        if self.frame is not None:
            Image.fromarray(self.frame.image[..., ::-1]).save(link_path, quality=FRAME_JPEG_QUALITY)
            entry = dict(name=str(name.with_suffix('')), **self.frame_fields)
            self._frame_list.write(f'{json.dumps(entry)}\n')
            return name, label_path
        target = _get_symlink_target(image, self.destination / self.images / name.parent)
        try:
            link_path.symlink_to(target)
        except OSError:  # FAT, and Windows without developer mode, do not support symlinks.
            shutil.copyfile(image, link_path)
        return name, label_path

    @cached_property
    def _frame_list(self) -> TextIO:
        return self._open(self.output / 'frames.jsonl')

    @property
    def _sanitized_class_names(self) -> list[str]:
        return [_INVALID_CHARACTERS.sub(' ', name) for name in self.classes]

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        self._open(self.output / name).writelines(f'{line}\n' for line in lines)


class _YoloWriter(_DirectoryWriter):
    """Also writes `cvat.zip`, an archive in which every `.txt` file is a label file.

    CVAT treats each `.txt` in an upload as a frame, and derives the task's directory prefix from
    the first of the deepest ones. With `train.txt` or `classes.txt` there, it finds no prefix.
    """

    labels, suffix = 'labels', '.txt'

    def start(self) -> None:
        self._list_file = self._open(self.output / 'train.txt')
        self._archive = self._files.enter_context(
            ZipFile(self.output / 'cvat.zip', 'w', strict_timestamps=False)
        )

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        name, label_file = self._add_files(image, name)
        # CVAT reads the label file beside each listed path, and takes the size from its frame.
        self._list_file.write(f'{self.labels}/{name}\n')
        width, height = size
        lines = [
            f'{label} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} '
            f'{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n'
            for label, (x1, y1, x2, y2) in zip(detections.labels.tolist(), boxes)
        ]
        label_file.write_text(''.join(lines))
        self._archive.write(label_file, label_file.relative_to(self.output))
        if detections.polygons is not None:  # The archive keeps boxes: YOLO 1.1 has no polygons.
            lines = [
                f'{label} {" ".join(f"{value:.6f}" for value in (points / size).flat)}\n'
                for label, points in zip(detections.labels.tolist(), detections.polygons)
            ]
            label_file.write_text(''.join(lines))

    def _format_obj_data(self, list_name: str) -> str:
        return f'classes = {len(self.classes)}\ntrain = {list_name}\nnames = obj.names\n'

    def finish(self) -> None:
        self._write_lines('classes.txt', self._sanitized_class_names)  # Label Studio
        self._write_lines('obj.names', self._sanitized_class_names)  # Darknet
        self._open(self.output / 'obj.data').write(self._format_obj_data('train.txt'))
        ultralytics_config = dict(
            train=self.images, val=self.images, names=dict(enumerate(self.classes))
        )
        yaml.safe_dump(
            ultralytics_config, self._open(self.output / 'data.yaml'), allow_unicode=True
        )
        self._list_file.flush()
        self._archive.write(self.output / 'train.txt', 'train.list')
        self._archive.writestr(
            'obj.names', ''.join(f'{name}\n' for name in self._sanitized_class_names)
        )
        self._archive.writestr('obj.data', self._format_obj_data('train.list'))


class _VocWriter(_DirectoryWriter):
    labels, suffix = 'Annotations', '.xml'

    def start(self) -> None:
        self._list_file = self._open(self.output / 'ImageSets' / 'Main' / 'default.txt')
        self._escaped_names = list(map(escape, self._sanitized_class_names))

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        name, label_file = self._add_files(image, name)
        self._list_file.write(f'{name.with_suffix("")}\n')
        objects = [
            f'  <object><name>{self._escaped_names[label]}</name><difficult>0</difficult>'
            f'<score>{score}</score><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>'
            f'<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n'
            for label, score, (x1, y1, x2, y2) in zip(
                detections.labels.tolist(), _round_values(detections.scores), boxes
            )
        ]
        label_file.write_text(
            f'<annotation>\n  <filename>{escape(str(name))}</filename>\n  <size><width>{size[0]}'
            f'</width><height>{size[1]}</height><depth>3</depth></size>\n'
            f'{"".join(objects)}</annotation>\n',
            encoding='utf-8',
        )

    def finish(self) -> None:
        # labelmap.txt cannot escape these characters; without it, CVAT uses the task's labels.
        if not any(':' in name or name.startswith('#') for name in self.classes):
            self._write_lines(
                'labelmap.txt', [f'{name}:::' for name in self._sanitized_class_names]
            )


WRITERS = {'coco': _CocoWriter, 'yolo': _YoloWriter, 'voc': _VocWriter}


@contextmanager
def open_writer(
    format: str | type[Writer], output: PathLike, classes: Sequence[str], image_root: PathLike
) -> Iterator[Writer]:
    """Yield a writer whose `output` is created atomically when the block ends without an error.

    Args:
        format: 'coco' for one JSON file; 'yolo' or 'voc' for a directory; or a `Writer` subclass.
        output: The path to create. Only unmodified predictions are replaced.
        classes: Class names, indexed by the detections' labels.
        image_root: The directory to which image names are relative.
    """
    writer_class = (
        WRITERS[validate_choice('format', format, WRITERS)] if isinstance(format, str) else format
    )
    output = Path(os.path.realpath(output))
    _check_replaceable(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        attach_filename(output),
        tempfile.TemporaryDirectory(prefix='.mmssod-', dir=output.parent) as staging_directory,
    ):
        staged_path = Path(staging_directory, 'new')
        with ExitStack() as files:
            writer = writer_class(
                staged_path, output, classes, Path(os.path.abspath(image_root)), files
            )
            yield writer
            writer.finish()
        if staged_path.is_dir():
            write_manifest(staged_path)
        else:
            with staged_path.open('r+b') as file:
                file.seek(file.readline().index(_CHECKSUM_PLACEHOLDER.encode()))
                file.write(_compute_checksum(staged_path))
        _check_replaceable(output)
        if output.is_dir() or (staged_path.is_dir() and output.exists()):
            output.rename(Path(staging_directory, 'old'))
        staged_path.replace(output)


def _compute_checksum(file: Path) -> bytes:
    """Return the CRC-32 of all lines but the first, as 8 hexadecimal digits."""
    with file.open('rb') as stream:
        stream.readline()
        return b'%08x' % reduce(lambda checksum, line: zlib.crc32(line, checksum), stream, 0)


def has_valid_checksum(file: Path) -> bool:
    head, placeholder = read_head(file), _CHECKSUM_PLACEHOLDER.encode()
    return any(
        head.startswith(header.partition(placeholder)[0])
        and head.startswith(header.replace(placeholder, _compute_checksum(file)))
        for header in (_COCO_HEADER.encode(), RANKING_HEADER.encode())
    )


def _check_replaceable(output: Path) -> None:
    """Raise `UserError` unless `output` is absent, empty, or unmodified predictions."""
    if not output.exists():
        return
    if output == Path.cwd():
        reason: str | None = 'it is the working directory'
    elif output.is_dir():
        reason = find_first_change(output)
    elif output.is_file() and (not output.stat().st_size or has_valid_checksum(output)):
        reason = None
    else:
        reason = 'it has no matching checksum'
    if reason:
        raise UserError(
            f'{output} exists, and holds something other than unmodified predictions ({reason}): '
            'choose another output path, or remove it.'
        )
