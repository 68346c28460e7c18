"""Running an exported ONNX graph with ONNX Runtime, without PyTorch or MMDetection."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmssod.data.classes import validate_class_names
from mmssod.data.detections import Detections
from mmssod.data.intensity import validate_intensity_range
from mmssod.engine.base_detector import BaseDetector
from mmssod.engine.inputs import compute_resized_size
from mmssod.errors import UserError

CPU_PROVIDER, CUDA_PROVIDER = 'CPUExecutionProvider', 'CUDAExecutionProvider'
OUTPUT_NAMES = ['boxes', 'scores', 'labels']


def _get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which PyTorch follows too, or else the number of usable CPUs."""
    value = os.environ.get('OMP_NUM_THREADS', '')
    return (value.isdigit() and int(value)) or len(os.sched_getaffinity(0))


def _select_providers(device: str, available_providers: Sequence[str]) -> list[Any]:
    device_type, _, index = device.partition(':')
    if device_type == 'cpu':
        return [CPU_PROVIDER]
    if device_type != 'cuda' or CUDA_PROVIDER not in available_providers:
        raise UserError(
            f'The device {device} cannot be used with an ONNX file: try cpu, or for cuda install '
            'onnxruntime-gpu.'
        )
    return [(CUDA_PROVIDER, dict(device_id=index or '0')), CPU_PROVIDER]


class OnnxDetector(BaseDetector):
    """A graph that `mmssod export --onnx` wrote. See `mmssod.load`."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise UserError(f"{path} needs onnxruntime: pip install 'mmssod[onnx]'.") from error
        self.checkpoint, self.refiners = path, {}
        available_providers = onnxruntime.get_available_providers()
        self._device = device or ('cuda' if CUDA_PROVIDER in available_providers else 'cpu')
        self._providers = _select_providers(self._device, available_providers)
        self._thread_count = _get_thread_count()
        self._sessions: dict[int, Any] = {}
        session = self._get_session(self._thread_count)
        metadata = {}
        for key, text in session.get_modelmeta().custom_metadata_map.items():
            with suppress(ValueError):  # Other tools add entries that are not JSON.
                metadata[key] = json.loads(text)
        if 'classes' not in metadata or [i.name for i in session.get_inputs()] != ['image']:
            raise UserError(
                f'{path} lacks the `classes` metadata or the `image` input: give a file that '
                '`mmssod export --onnx` wrote.'
            )
        self.classes = validate_class_names(f'The classes of {path}', metadata['classes'])
        self.intensity_range = validate_intensity_range(
            f'The intensity_range of {path}', metadata.get('intensity_range', 'dtype')
        )
        self.scale = metadata.get('scale') and tuple(metadata['scale'])
        self.role = 'model'
        self._apply_export_metadata(metadata)

    @property
    def device(self) -> str:
        return self._device

    def _get_session(self, thread_count: int) -> Any:
        import onnxruntime

        if thread_count not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = thread_count, 3
            # Idle threads would otherwise spin, and take the CPU from the decoder threads.
            options.add_session_config_entry('session.force_spinning_stop', '1')
            try:
                self._sessions[thread_count] = onnxruntime.InferenceSession(
                    self.checkpoint, options, self._providers
                )
            except Exception as error:  # onnxruntime's errors share no base class.
                raise UserError(
                    f'ONNX Runtime cannot load {self.checkpoint} ({str(error).splitlines()[0]}): '
                    'copy or export it again.'
                ) from error
        return self._sessions[thread_count]

    def _detect_image(self, session: Any, image: np.ndarray) -> Detections:
        size = image.shape[1::-1]
        # OpenCV resizes as the graph would, and many times faster.
        resized_size = compute_resized_size(image, self.scale) if self.scale else size
        boxes, scores, labels = session.run(
            OUTPUT_NAMES, {'image': cv2.resize(image, resized_size)}
        )
        boxes = (boxes * np.tile(np.divide(size, resized_size), 2)).clip(0, size * 2)
        return Detections(np.zeros(len(boxes), int), boxes.astype(np.float32), scores, labels)

    def _detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        if self.device != 'cpu' or len(images) < self._thread_count:
            session = self._get_session(self._thread_count)
            return [self._detect_image(session, image) for image in images]
        # One image per thread scales better than all threads on each image.
        with ThreadPoolExecutor(self._thread_count) as executor:
            return list(executor.map(partial(self._detect_image, self._get_session(1)), images))
