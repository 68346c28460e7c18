"""Static int8 quantization of an exported graph, by onnxruntime."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from mmssod.export.onnx_file import suppress_warnings

WEIGHTED_OPS = ('Conv', 'Gemm', 'MatMul')
# These stay in int8 between quantized layers, which saves converting their inputs and outputs.
WEIGHTLESS_OPS = ('Add', 'MaxPool', 'Relu', 'Resize')
# The scores and box offsets need more than 256 values, and these layers are cheap.
OUTPUT_LAYER_SUFFIXES = ('_cls', '_reg', '_centerness')


class _ImageReader(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._inputs = (dict(image=image) for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def select_quantized_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the hidden layers with weights, and of the nodes that connect them.

    A transformer's residual additions are not among the latter, as they have a float input.
    """
    initializer_names = {initializer.name for initializer in graph.initializer}
    names = []
    quantized_tensors: set[str] = set()
    for node in graph.node:
        if node.op_type in WEIGHTED_OPS:
            module_name = node.name.partition('/')[0]
            is_selected = node.input[1] in initializer_names and not module_name.endswith(
                OUTPUT_LAYER_SUFFIXES
            )
        else:
            inputs = node.input if node.op_type == 'Add' else node.input[:1]
            is_selected = node.op_type in WEIGHTLESS_OPS and quantized_tensors.issuperset(inputs)
        if is_selected:
            names.append(node.name)
            quantized_tensors.update(node.output)
    return names


def quantize_graph(source: Path, target: Path, images: Iterable[np.ndarray]) -> None:
    """Write the int8 version of the graph `source`, calibrated on uint8 BGR `images`."""
    model = onnx.load(source)
    with suppress_warnings():
        quantization.quantize_static(
            source,
            target,
            _ImageReader(images),
            op_types_to_quantize=[*WEIGHTED_OPS, *WEIGHTLESS_OPS],
            nodes_to_quantize=select_quantized_nodes(model.graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # 7-bit weights: x86 processors without VNNI saturate the sums of 8-bit products.
            reduce_range=True,
            # The mean of the images' ranges, so that one outlier does not set the step size.
            extra_options=dict(CalibMovingAverage=True),
        )
