"""How well a box's predicted uncertainty predicts its true IoU: the OCL paper's Figure 1."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torchvision.ops import box_area, box_iou
from tqdm import tqdm

from mmssod.analysis.detector import AnalysisDetector, select_evenly_spaced
from mmssod.data.config import parse_tiling
from mmssod.datasets.inference_dataset import InferenceDataset
from mmssod.datasets.tiles import tile_images
from mmssod.errors import UserError
from mmssod.models import Boxes, View
from mmssod.models.adapters import Adapter
from mmssod.models.filters import JitterFilter
from mmssod.structures import box_ops
from mmssod.visualization.figures import create_figure

AXIS_LABELS = {
    'sigma': 'Sigma, mean of four edges',
    'jitter': 'Spread under box jitter',
    'predicted_iou': 'Predicted IoU (0.5 to 1, as 0 to 1)',
    'score': 'Class score',
}
MATCH_IOU_THRESHOLD = 0.5
BIN_EDGES = np.arange(11) / 10
MAX_PLOTTED_BOXES = 5000


def _compute_box_measures(adapter: Adapter, boxes: Boxes) -> dict[str, torch.Tensor]:
    """Return the (images, rows) values that filters threshold, of those the detector supports."""
    measures = {}
    if 'sigmas' in boxes.extras:
        measures['sigma'] = boxes.extras['sigmas'].mean(-1)
    if set(JitterFilter.needs) <= adapter.get_capabilities(adapter.detector):
        measures['jitter'] = JitterFilter().compute_uncertainty(adapter, boxes)
    if 'ious' in boxes.extras:
        measures['predicted_iou'] = boxes.extras['ious']
    return {**measures, 'score': boxes.scores}


def compute_true_ious(
    detections: np.ndarray, annotations: np.ndarray, crowd: np.ndarray
) -> np.ndarray:
    """Return each detection's highest IoU with any object, or NaN if it only matches a crowd."""
    boxes, gt_boxes, crowd_boxes = (
        torch.from_numpy(array).double()
        for array in (detections, annotations[~crowd], annotations[crowd])
    )
    ious = box_iou(boxes, gt_boxes).numpy().max(1, initial=0)
    top_left = torch.maximum(boxes[:, None, :2], crowd_boxes[:, :2])
    bottom_right = torch.minimum(boxes[:, None, 2:], crowd_boxes[:, 2:])
    is_in_crowd = (
        ((bottom_right - top_left).clamp(min=0).prod(2) > box_area(boxes)[:, None] / 2)
        .any(1)
        .numpy()
    )
    return np.where(is_in_crowd & (ious < MATCH_IOU_THRESHOLD), np.nan, ious)


@torch.no_grad()
def measure_uncertainty(
    detector: AnalysisDetector, min_score: float = 0.3, count: int | None = None
) -> dict[str, np.ndarray]:
    """Return a (detections,) array for each measure and 'true_iou', on the validation images."""
    model = detector.model
    val_images = tile_images(detector.val, parse_tiling(detector.config.data.get('tiling')))
    preprocessor = model.data_preprocessor
    dataset = InferenceDataset(
        val_images.paths, detector.scale, preprocessor.pad_size_divisor, model.intensity_range
    )
    chunks = defaultdict(list)
    torch.manual_seed(0)  # The jitter is random.
    for index in tqdm(
        select_evenly_spaced(len(val_images), count), 'Measuring', leave=False, disable=None
    ):
        batch_item = dataset[[index]]
        for path, reason in batch_item['unreadable']:
            raise UserError(f'{path} cannot be read ({reason}): check --data-root.')
        (batch,) = batch_item['batches']
        view = View.from_batch(batch, preprocessor)
        adapter = model.adapter(getattr(model, detector.role), view, torch.float32)
        boxes = adapter.detect(min_score)
        for name, column in _compute_box_measures(adapter, boxes).items():
            chunks[name].append(column[boxes.valid].cpu().numpy())
        xyxy = (
            box_ops.transform_boxes(boxes.xyxy, view.inverses[:, None])[boxes.valid].cpu().numpy()
        )
        # The annotations may have been made on a resized copy of the file.
        xyxy = xyxy * np.tile(val_images.sizes[index] / batch['original_sizes'][0], 2)
        rows = val_images.get_rows(index)
        chunks['true_iou'].append(
            compute_true_ious(xyxy, val_images.boxes[rows], val_images.crowd[rows])
        )
    columns = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    is_evaluated = ~np.isnan(columns['true_iou'])
    if not is_evaluated.any():
        raise UserError(
            f'The {detector.role} of {detector.checkpoint} finds no box above {min_score}: lower '
            '--min-score, or use a later checkpoint.'
        )
    return {name: column[is_evaluated] for name, column in columns.items()}


def _compute_rank_correlation(values: np.ndarray, ious: np.ndarray) -> float | None:
    if len(values) < 3 or np.ptp(values) == 0 or np.ptp(ious) == 0:
        return None
    return float(spearmanr(values, ious)[0])


def summarize_uncertainty(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return Spearman correlations over all boxes and matched boxes, and medians by IoU bin."""
    ious = columns['true_iou']
    is_matched, bin_indices = ious >= MATCH_IOU_THRESHOLD, np.digitize(ious, BIN_EDGES[1:-1])
    bin_masks = [bin_indices == bin_index for bin_index in range(len(BIN_EDGES) - 1)]
    return {
        'boxes': len(ious),
        'matched': int(is_matched.sum()),
        'boxes_by_iou': [int(mask.sum()) for mask in bin_masks],
        'measures': {
            name: {
                'spearman': _compute_rank_correlation(values, ious),
                'spearman_matched': _compute_rank_correlation(values[is_matched], ious[is_matched]),
                'median_by_iou': [
                    float(np.median(values[mask])) if mask.any() else None for mask in bin_masks
                ],
            }
            for name, values in columns.items()
            if name != 'true_iou'
        },
    }


def draw_uncertainty(columns: dict[str, np.ndarray], summary: dict[str, Any]) -> Figure:
    measures = summary['measures']
    figure = create_figure(4.2 * len(measures), 4)
    plot_indices = select_evenly_spaced(summary['boxes'], MAX_PLOTTED_BOXES)
    bin_centers = [(low + high) / 2 for low, high in pairwise(BIN_EDGES)]
    for axes, (name, statistics) in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures.items()
    ):
        axes.scatter(
            columns['true_iou'][plot_indices],
            columns[name][plot_indices],
            s=8,
            alpha=0.4,
            linewidths=0,
        )
        medians = np.array(statistics['median_by_iou'], float)
        axes.plot(bin_centers, medians, 'o-', color='C3', markersize=4, label='median')
        overall_correlation, matched_correlation = (
            'undefined' if value is None else f'{value:+.2f}'
            for value in (statistics['spearman'], statistics['spearman_matched'])
        )
        axes.set_title(
            f'Rank correlation {overall_correlation} over {summary["boxes"]} boxes\n'
            f'{matched_correlation} over the {summary["matched"]} with IoU ≥ {MATCH_IOU_THRESHOLD}',
            fontsize=10,
        )
        axes.set(xlabel='True IoU', ylabel=AXIS_LABELS[name], xlim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure
