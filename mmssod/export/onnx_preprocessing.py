"""The first part of the ONNX graph: resizing, normalization and padding.

It is written in ONNX's operators, so that the network after it is exported with regular symbolic
input sizes instead of data-dependent ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnxscript import DOUBLE, FLOAT, INT64, UINT8, UINT32, ir, optimizer, script
from onnxscript import opset18 as op

FIXED_POINT_SCALE = 2.0**11
NAME_PREFIX = 'preprocessing/'  # of every tensor but the input, to differ from the network's


@script(default_opset=op)
def _compute_linear_taps(source_size: INT64, target_size: INT64):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Return the two source indices and fixed-point weights of each output pixel on one axis."""
    centers = op.Cast(op.Range(0, target_size, 1), to=DOUBLE.dtype) + 0.5
    ratio = op.Cast(source_size, to=DOUBLE.dtype) / op.Cast(target_size, to=DOUBLE.dtype)
    position = op.Cast(centers * ratio - 0.5, to=FLOAT.dtype)
    index = op.Cast(op.Floor(position), to=INT64.dtype)
    weight = (position - op.Floor(position)) * FIXED_POINT_SCALE
    return (
        op.Clip(index, 0, source_size - 1),
        op.Clip(index + 1, 0, source_size - 1),
        op.Cast(op.Round(FIXED_POINT_SCALE - weight), to=UINT32.dtype),
        op.Cast(op.Round(weight), to=UINT32.dtype),
    )


@script(default_opset=op)
def _shift_right(values: UINT32[...], bit_count: INT64) -> UINT32[...]:
    return op.BitShift(values, op.Cast(bit_count, to=UINT32.dtype), direction='RIGHT')


@script(default_opset=op)
def _interpolate_rows(rows: UINT8[...], width: INT64) -> UINT32[...]:
    """Resize (height, source width, 3) `rows` to (3, height, `width`), in 7-bit fixed point."""
    left, right, left_weight, right_weight = _compute_linear_taps(op.Shape(rows)[1], width)
    left_pixels = op.Transpose(op.Gather(rows, left, axis=1), perm=[2, 0, 1])
    right_pixels = op.Transpose(op.Gather(rows, right, axis=1), perm=[2, 0, 1])
    left_terms = op.Cast(left_pixels, to=UINT32.dtype) * left_weight
    right_terms = op.Cast(right_pixels, to=UINT32.dtype) * right_weight
    return _shift_right(left_terms + right_terms, 4)


@script(default_opset=op)
def _rescale_image(image: UINT8[...], scale: DOUBLE[...]) -> FLOAT[...]:
    """Resize (height, width, 3) to (3, H, W) as `Rescale` does: bilinear, in OpenCV's fixed point.

    ONNX's Resize differs by one intensity level in some pixels, which changes the boxes. `scale`
    holds the limits of the short and the long side.
    """
    source_size = op.Shape(image, end=2)
    sides = op.Cast(source_size, to=DOUBLE.dtype)
    factor = op.ReduceMin(scale / op.Concat(op.ReduceMin(sides), op.ReduceMax(sides), axis=0))
    size = op.Max(op.Cast(sides * factor + 0.5, to=INT64.dtype), 1)
    if op.ReduceMax(op.Abs(size - source_size), keepdims=0) == 0:
        pixels = op.Cast(op.Transpose(image, perm=[2, 0, 1]), to=FLOAT.dtype)
    else:
        top, bottom, top_weight, bottom_weight = _compute_linear_taps(source_size[0], size[0])
        top_rows = _interpolate_rows(op.Gather(image, top), size[1])
        bottom_rows = _interpolate_rows(op.Gather(image, bottom), size[1])
        top_terms = _shift_right(top_rows * op.Unsqueeze(top_weight, [1]), 16)
        bottom_terms = _shift_right(bottom_rows * op.Unsqueeze(bottom_weight, [1]), 16)
        pixels = op.Cast(_shift_right(top_terms + bottom_terms + 2, 2), to=FLOAT.dtype)
    return pixels


def build_preprocessing_graph(preprocessor: Any, scale: Sequence[int]) -> onnx.ModelProto:
    """Return a model that maps a uint8 BGR `image` to the inputs of `OnnxGraph`.

    Args:
        preprocessor: the detector's `DetDataPreprocessor`.
        scale: the size to resize the image to, as in `data.scale`.
    """
    limits = onnx.numpy_helper.from_array(np.array(sorted(scale), np.float64))
    channel_order = [2, 1, 0] if preprocessor._channel_conversion else [0, 1, 2]
    statistics = (preprocessor.mean, preprocessor.std) if preprocessor._enable_normalize else (0, 1)
    mean, std = (onnx.numpy_helper.from_array(np.asarray(x, np.float32)) for x in statistics)
    divisor, pad_value = preprocessor.pad_size_divisor, float(preprocessor.pad_value)

    @script(default_opset=op)
    def preprocess(
        image: UINT8['height', 'width', 3],  # type: ignore[name-defined, valid-type]  # noqa: F821
    ) -> tuple[FLOAT[1, 3, None, None, None, None], FLOAT[2], FLOAT[2]]:  # type: ignore[valid-type]
        resized = _rescale_image(image, op.Constant(value=limits))
        channels = op.Gather(resized, op.Constant(value_ints=channel_order))
        normalized = (channels - op.Constant(value=mean)) / op.Constant(value=std)
        shape = op.Shape(resized, start=1)
        pads = op.Concat(op.Constant(value_ints=[0, 0, 0, 0]), op.Mod(-shape, divisor), axis=0)
        padded = op.Pad(normalized, pads, pad_value)
        cells = op.Shape(padded, start=1) / divisor
        side = op.Constant(value_ints=[divisor])
        pixels = op.Reshape(padded, op.Concat([1, 3], cells[0:1], side, cells[1:2], side, axis=0))
        size = op.Cast(op.Gather(shape, [1, 0]), to=FLOAT.dtype)
        original_size = op.Cast(op.Gather(op.Shape(image), [1, 0]), to=FLOAT.dtype)
        return pixels, size, original_size

    model = optimizer.optimize(ir.from_proto(preprocess.to_model_proto()))
    # `onnx.compose.add_prefix` would miss the initializers that the branches of `If` read.
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        if name != 'image':
            value.name = f'{NAME_PREFIX}{name}'
    return ir.to_proto(model)
