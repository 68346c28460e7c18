"""ONNX export, verified by comparing onnxruntime's detections with MMDetection's."""

import ast
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cv2
import numpy as np
import onnx
import onnx_ir.passes.common
import onnxruntime
import torch
from mmdet.structures import DetDataSample
from tqdm import tqdm

from mmssod.datasets.transforms import Rescale
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.errors import UserError
from mmssod.export.mmdetection import MMDetectionExporter
from mmssod.export.onnx_graph import OnnxGraph
from mmssod.export.onnx_ops import ONNX_TRANSLATIONS, OPSET
from mmssod.export.onnx_preprocessing import NAME_PREFIX, build_preprocessing_graph

NETWORK_INPUTS = ('pixels', 'size', 'original_size')
EXAMPLE_SIZE = (768, 1024)
OUTPUT_NAMES = ('boxes', 'scores', 'labels')
# Height and width as multiples of the scale's long side, and the score threshold. A trained
# detector finds nothing in noise, so 0 forces boxes to compare; 1 tests the empty output.
VERIFICATION_CASES = ((0.61, 1.0, None), (1.73, 1.21, 0.0), (0.13, 0.47, 0.0), (0.5, 0.5, 1.0))
# Rounding errors can reorder near-equal scores, in NMS or at a top-k limit.
MIN_MATCH_RATE = 0.9


def _make_noise_image(height: float, width: float) -> np.ndarray:
    """Return smooth uint8 noise at three spatial frequencies."""
    generator, size = np.random.default_rng(0), (max(int(width), 1), max(int(height), 1))
    octaves = [cv2.resize(generator.random((side, side, 3)), size) for side in (5, 17, 61)]
    return (np.mean(octaves, axis=0) * 512 - 128).clip(0, 255).astype(np.uint8)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide the warnings that the ONNX tools log for each node that they skip."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action='ignore'):
            yield
    finally:
        logging.disable(previous_level)


def _export_network(graph: OnnxGraph) -> onnx.ModelProto:
    """Convert `graph` with `torch.export`, and name each node after the module that it is in."""
    divisor = graph.network.data_preprocessor.pad_size_divisor
    # No level may have a side of 1 in the example, as `torch.export` would fix that side.
    rows, columns = (side // divisor for side in EXAMPLE_SIZE)
    pixels = torch.zeros(1, 3, rows, divisor, columns, divisor)
    example_inputs = (pixels, torch.ones(2), torch.ones(2), torch.zeros(1))
    dynamic = torch.export.Dim.DYNAMIC
    with suppress_warnings(), torch.no_grad():
        try:
            program = torch.export.export(
                graph, example_inputs, dynamic_shapes=({2: dynamic, 4: dynamic}, None, None, None)
            )
            onnx_program = torch.onnx.export(
                program,
                input_names=[*NETWORK_INPUTS, 'min_score'],
                output_names=OUTPUT_NAMES,
                opset_version=OPSET,
                custom_translation_table=ONNX_TRANSLATIONS,
                verbose=False,
            )
        except Exception as error:  # This runs the user's modules on symbolic tensors.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise _make_conversion_error(str(cause).strip().partition('\n')[0]) from error
    assert onnx_program is not None
    for node in onnx_program.model.graph:
        scopes = ast.literal_eval(node.metadata_props.get('pkg.torch.onnx.name_scopes', '[]'))
        node.name = f'{"".join(scopes[-2:-1])}/{node.name}'
    # The metadata has stack traces, with local paths.
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(onnx_program.model)
    return onnx_program.model_proto


def _build_model(graph: OnnxGraph, preprocessing: onnx.ModelProto) -> onnx.ModelProto:
    """Join the preprocessing and the network, with `min_score` as a constant."""
    network = _export_network(graph)
    preprocessing.ir_version = network.ir_version
    io_map = [(f'{NAME_PREFIX}{name}', name) for name in NETWORK_INPUTS]
    model = onnx.compose.merge_models(
        preprocessing, network, io_map, name='detector', doc_string='', producer_name='pytorch'
    )
    del model.graph.input[1:]
    # These shapes assume the example's guards, which other image sizes need not satisfy.
    del model.graph.value_info[:]
    min_score = np.array([graph.cfg.get('score_thr', 0)], np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(min_score, 'min_score'))
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = 'objects'
    return model


def _make_conversion_error(reason: str) -> UserError:
    return UserError(f'This detector does not convert to ONNX ({reason}): export without --onnx.')


def _run_pytorch(graph: OnnxGraph, image: np.ndarray, min_score: float) -> list[np.ndarray]:
    """Run MMDetection's inference on a resized image."""
    sample = DetDataSample(metainfo=dict(img_shape=image.shape[:2], scale_factor=(1.0, 1.0)))
    graph.cfg['score_thr'] = min_score
    with torch.no_grad():
        batch = dict(inputs=[torch.from_numpy(image).permute(2, 0, 1)], data_samples=[sample])
        detections = graph.network.test_step(batch)[0].pred_instances
    if graph.is_detr:  # It has no score threshold.
        detections = detections[detections.scores > min_score]
    return [detections[name].numpy() for name in ('bboxes', 'scores', 'labels')]


def _run_onnxruntime(
    serialized_model: bytes, image: np.ndarray, min_score: float
) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    threshold = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([min_score], np.float32))
    options.add_initializer('min_score', threshold)
    try:
        session = onnxruntime.InferenceSession(serialized_model, options, ['CPUExecutionProvider'])
        return session.run(None, {'image': image})
    except Exception as error:  # onnxruntime's errors share no base class.
        raise _make_conversion_error(str(error).splitlines()[0]) from error


def compute_match_rate(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], tolerance: float
) -> float:
    """Return the fraction of boxes matched in label, score, and edges to `tolerance` pixels."""
    (boxes, scores, labels), (other_boxes, other_scores, other_labels) = first, second
    matches = (
        (np.abs(boxes[:, None] - other_boxes).max(2) <= tolerance)
        & np.isclose(scores[:, None], other_scores, rtol=0.01, atol=1e-7)
        & (labels[:, None] == other_labels)
    )
    count = max(matches.shape)
    return min(matches.any(0).sum(), matches.any(1).sum()) / count if count else 1.0


def export_verified_onnx(exporter: MMDetectionExporter) -> bytes:
    """Return the serialized ONNX model, raising `UserError` if its detections differ."""
    graph = OnnxGraph(exporter.network, exporter.scale).eval()
    preprocessing = build_preprocessing_graph(exporter.network.data_preprocessor, exporter.scale)
    model = _build_model(graph, preprocessing)
    metadata = {key: json.dumps(value) for key, value in exporter.metadata.items()}
    onnx.helper.set_model_props(model, metadata)
    serialized_model, side = model.SerializeToString(), max(exporter.scale)
    default_min_score = graph.cfg.get('score_thr', 0)
    for height, width, min_score in tqdm(
        VERIFICATION_CASES, 'Checking the graph', leave=False, disable=None
    ):
        pipeline_input = make_pipeline_input(
            _make_noise_image(height * side, width * side), exporter.scale
        )
        image = Rescale()(pipeline_input)['img']  # OpenCV's rounding depends on the processor.
        min_score = default_min_score if min_score is None else min_score
        detections = _run_onnxruntime(serialized_model, image, min_score)
        match_rate = compute_match_rate(
            detections, _run_pytorch(graph, image, min_score), tolerance=0.1
        )
        if match_rate < MIN_MATCH_RATE:
            raise _make_conversion_error(
                f'on a {image.shape[1]} x {image.shape[0]} image only {match_rate:.0%} of its '
                f"boxes match PyTorch's, expected at least {MIN_MATCH_RATE:.0%}"
            )
    return serialized_model
