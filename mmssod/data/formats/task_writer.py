"""Writing a labeling task: copies of images, with pre-labels for CVAT and Label Studio."""

import json
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from mmssod.data.detections import Detections
from mmssod.data.formats.writers import Size, Writer, open_writer

IMAGE_DIRECTORY = 'images'
COCO_FILE, TASKS_FILE, INTERFACE_FILE = 'predictions.json', 'label-studio.json', 'label-studio.xml'
_UNSAFE_CHARACTERS = re.compile(r'[^\w.-]|^\.')  # in a URL or an upload's name


class TaskWriter(Writer):
    """Copies the images into one directory, since annotation tools upload by base name.

    Attributes:
        image_paths: The final path of each copy.
    """

    def start(self) -> None:
        self.image_paths: list[str] = []
        self._stems: set[str] = set()
        self._tasks: list[dict[str, Any]] = []
        self._directory = self.output.resolve() / IMAGE_DIRECTORY
        self._directory.mkdir(parents=True)
        self._coco = self._files.enter_context(
            open_writer('coco', self.output / COCO_FILE, self.classes, self._directory)
        )

    def write(
        self, image: Path, name: PurePosixPath, size: Size, boxes: list, detections: Detections
    ) -> None:
        base_stem, suffix = os.path.splitext(_UNSAFE_CHARACTERS.sub('_', name.name))
        stem, suffix_index = base_stem, 1
        while stem.lower() in self._stems:  # YOLO and VOC exports name label files by stem.
            suffix_index += 1
            stem = f'{base_stem}_{suffix_index}'
        self._stems.add(stem.lower())
        copied_path = shutil.copyfile(image, self._directory / f'{stem}{suffix}')
        self.image_paths.append(str(self.destination / IMAGE_DIRECTORY / copied_path.name))
        self._coco.add(copied_path, size, detections)
        results = [
            _make_region(box, size, self.classes[label], round(score, 5))
            for box, label, score in zip(boxes, detections.labels, detections.scores.tolist())
        ]
        self._tasks.append(
            dict(
                data=dict(
                    image=f'/data/local-files/?d={IMAGE_DIRECTORY}/{quote(copied_path.name)}'
                ),
                predictions=[dict(model_version='mmssod', result=results)],
            )
        )

    def finish(self) -> None:
        json.dump(self._tasks, self._open(self.output / TASKS_FILE), indent=1)
        labels = ''.join(f'    <Label value={quoteattr(name)}/>\n' for name in self.classes)
        self._open(self.output / INTERFACE_FILE).write(
            '<View>\n  <Image name="image" value="$image"/>\n'
            f'  <RectangleLabels name="label" toName="image">\n{labels}  </RectangleLabels>\n'
            '</View>\n'
        )


def _make_region(box: list[float], size: Size, name: str, score: float) -> dict[str, Any]:
    """Return a Label Studio result, whose coordinates are percentages of the image size."""
    x1, y1, x2, y2 = (100 * value / side for value, side in zip(box, size * 2))
    return dict(
        from_name='label',
        to_name='image',
        type='rectanglelabels',
        original_width=size[0],
        original_height=size[1],
        score=score,
        value=dict(x=x1, y=y1, width=x2 - x1, height=y2 - y1, rotation=0, rectanglelabels=[name]),
    )
