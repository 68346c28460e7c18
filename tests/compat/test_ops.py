"""The replacement ops, called through mmcv, against reference implementations in Python."""

import math
import sys
from itertools import product

import pytest
import torch

from mmssod.compat import ops as compat_ops
from mmssod.errors import UserError

# isort: split
from mmcv import ops

pytestmark = pytest.mark.skipif(
    not isinstance(sys.modules['mmcv._ext'], compat_ops._Extension), reason='mmcv is compiled'
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def assert_outputs_and_gradients_close(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def make_overlapping_boxes():
    corners = torch.rand(60, 2) * 12
    return torch.cat([corners, corners + 2 + torch.rand(60, 2) * 6], 1), torch.rand(60)


def compute_reference_nms(boxes, scores, threshold, offset=0, labels=None):
    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    def compute_iou(a, b):
        intersection = compute_area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return intersection / (compute_area(*a) + compute_area(*b) - intersection)

    boxes, kept = boxes.tolist(), []
    for new in scores.argsort(descending=True).tolist():
        same_class = [old for old in kept if labels is None or labels[old] == labels[new]]
        if all(compute_iou(boxes[new], boxes[old]) <= threshold for old in same_class):
            kept.append(new)
    return kept


@pytest.mark.parametrize('offset', [0, 1])
def test_nms(offset):
    boxes, scores = make_overlapping_boxes()
    expected = compute_reference_nms(boxes, scores, 0.4, offset)
    assert expected != compute_reference_nms(boxes, scores, 0.4, 1 - offset)
    detections, kept = ops.nms(boxes, scores, 0.4, offset)
    assert kept.tolist() == expected
    assert torch.equal(detections, torch.cat([boxes, scores[:, None]], 1)[expected])


def test_batched_nms_and_empty_input():
    boxes, scores = make_overlapping_boxes()
    labels = torch.arange(60) % 3
    _, kept = ops.batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=0.3))
    assert kept.tolist() == compute_reference_nms(boxes, scores, 0.3, labels=labels.tolist())
    assert ops.nms(boxes[:0], scores[:0], 0.3)[0].shape == (0, 5)


def interpolate_bilinear(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return torch.zeros(len(image))
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    rows = [max(1 - abs(y - row), 0) for row in range(height)]
    columns = [max(1 - abs(x - column), 0) for column in range(width)]
    return torch.tensor(rows).float() @ image @ torch.tensor(columns).float()


def compute_reference_roi_align(features, rois, bins, scale, ratio, aligned):
    pooled = features.new_zeros(len(rois), features.shape[1], *bins)
    for roi_index, (image, *box) in enumerate(rois.tolist()):
        x1, y1, x2, y2 = (edge * scale - 0.5 * aligned for edge in box)
        min_size = 0 if aligned else 1
        bin_height, bin_width = max(y2 - y1, min_size) / bins[0], max(x2 - x1, min_size) / bins[1]
        samples_y, samples_x = ratio or math.ceil(bin_height), ratio or math.ceil(bin_width)
        for row, column, i, j in product(*map(range, (*bins, samples_y, samples_x))):
            y, x = (
                y1 + (row + (i + 0.5) / samples_y) * bin_height,
                x1 + (column + (j + 0.5) / samples_x) * bin_width,
            )
            pooled[roi_index, :, row, column] += interpolate_bilinear(
                features[int(image)], y, x
            ) / (samples_y * samples_x)
    return pooled


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(('ratio', 'aligned'), [(0, True), (2, True), (0, False)])
def test_roi_align(ratio, aligned, layout):
    features = torch.randn(2, 3, 6, 8).contiguous(memory_format=layout).requires_grad_()
    # Inside, smaller than a cell, and over the border.
    rois = torch.tensor([[1, 1.3, 0.7, 14.1, 9.2], [0, 5, 5, 5.9, 6.2], [1, -5.2, 3, 9, 17.3]])
    actual = ops.RoIAlign((2, 3), 0.5, ratio, aligned=aligned)(features, rois)
    expected = compute_reference_roi_align(features, rois, (2, 3), 0.5, ratio, aligned)
    assert_outputs_and_gradients_close(actual, expected, features)


@pytest.mark.parametrize('weight', [None, [0.5, 2.0, 3.0]])
@pytest.mark.parametrize(('reduction', 'gamma'), [('none', 2.0), ('mean', 1.5), ('sum', 0.0)])
def test_sigmoid_focal_loss(weight, reduction, gamma):
    logits = (torch.randn(5, 3) * 3).requires_grad_()
    labels, alpha = [0, 2, 3, 1, 3], 0.3  # 3 is background
    expected = torch.zeros(5, 3)
    for (row, label), column in product(enumerate(labels), range(3)):
        p = logits[row, column].sigmoid()
        p, class_weight = (p, alpha) if column == label else (1 - p, 1 - alpha)
        factor = weight[label] if weight and label < 3 else 1
        expected[row, column] = -factor * class_weight * (1 - p) ** gamma * p.log()
    expected = {'none': expected, 'mean': expected.sum() / 5, 'sum': expected.sum()}[reduction]
    weight = weight and torch.tensor(weight)
    actual = ops.sigmoid_focal_loss(logits, torch.tensor(labels), gamma, alpha, weight, reduction)
    assert_outputs_and_gradients_close(actual, expected, logits)


@pytest.mark.parametrize(
    'call',
    [
        lambda: ops.soft_nms(*make_overlapping_boxes()),
        lambda: ops.DeformConv2dPack(2, 2, 3, padding=1)(torch.ones(1, 2, 4, 4)),
        lambda: ops.RoIPool(2)(torch.ones(1, 2, 4, 4), torch.zeros(1, 5)),
        lambda: ops.RoIAlign(2, pool_mode='max')(torch.ones(1, 2, 4, 4), torch.zeros(1, 5)),
    ],
)
def test_unsupported_op_requires_compiled_mmcv(call):
    with pytest.raises(UserError, match='needs a compiled mmcv'):
        call()
