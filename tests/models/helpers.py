"""Steps with fixed pseudo boxes, and unbatched reference implementations."""

import torch

from mmssod.models import Boxes, Step, View
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model

# Per scene and image: (box as fractions of the weak view's size, label, score).
SCENES = {
    'none': [[], []],
    'one': [[], [((0.3, 0.3, 0.6, 0.65), 1, 0.95)]],
    'many': [
        [
            ((0.30, 0.30, 0.55, 0.55), 0, 0.98),
            ((0.50, 0.20, 0.75, 0.50), 1, 0.93),
            ((0.20, 0.50, 0.45, 0.80), 0, 0.60),
            ((0.40, 0.45, 0.70, 0.70), 2, 0.05),
        ],
        [((0.25, 0.25, 0.55, 0.50), 0, 0.80), ((0.45, 0.45, 0.75, 0.75), 2, 0.75)],
    ],
}


def build_perturbed_model(method, root, **options):
    """Return a config and a model with noise added to its weights, so that outputs vary by box."""
    cfg = make_tiny_config(method, root, model__detector__backbone__norm_eval=True, **options)
    model = make_tiny_model(cfg)
    with torch.no_grad():
        for pair in model.teacher_pairs():
            for parameter in (p for module in pair for p in module.parameters()):
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return cfg, model


def make_step(cfg, model, scene=None, seed=0, **batch_options):
    """Build a step. If `scene` is given, it replaces the teacher's detections."""
    batch = make_tiny_batch(cfg, model, seed, **batch_options)
    views = {k: View.from_batch(v, model.data_preprocessor) for k, v in batch['views'].items()}
    step = Step(model, views)
    if scene is not None:
        boxes = make_boxes(SCENES[scene] if isinstance(scene, str) else scene, views['weak'].sizes)
        step.teacher('weak').detect = lambda min_score: boxes.where(boxes.scores > min_score)
    return step


def make_boxes(scene, sizes):
    return Boxes.from_lists(
        [
            torch.tensor([box for box, _, _ in image]).view(-1, 4) * size.tile(2)
            for image, size in zip(scene, sizes)
        ],
        [torch.tensor([label for _, label, _ in image], dtype=torch.long) for image in scene],
        [torch.tensor([score for _, _, score in image]) for image in scene],
    )


def make_descending_keys(like):
    """Replace the sampler's random keys, so that it selects the first candidates."""
    return torch.linspace(0.99, 0, like.shape[1]).expand(like.shape)


def run_term(term, step):
    return term(step, **term.prepare(step))


def get_valid_indices(boxes):
    """Return the (image, row) index of each valid box."""
    return boxes.valid.nonzero().tolist()


class ReferenceRoIExtractor:
    """Computes one box's RoI feature with MMDetection's extractor and layers."""

    def __init__(self, detector, view):
        self.extractor = detector.roi_head.bbox_roi_extractor
        self.head = detector.roi_head.bbox_head
        self.levels = detector.extract_feat(view.images)[: self.extractor.num_inputs]

    def __call__(self, image, box):
        roi = torch.cat([torch.tensor([float(image)]), box])[None]
        hidden = self.extractor(self.levels, roi).flatten()
        for layer in self.head.shared_fcs:
            hidden = layer(hidden).relu()
        return hidden


def cosine_similarity(first, second):
    return first @ second / (first.norm() * second.norm())


def apply_reference_batch_norm(rows, layer):
    """Apply batch norm to `rows`. A single row is not normalized."""
    if len(rows) > 1:
        rows = (rows - rows.mean(0)) / (rows.var(0, unbiased=False) + 1e-5).sqrt()
    return rows * layer.weight + layer.bias if layer.affine else rows


def apply_reference_head(head, rows):
    """Apply a projection or prediction head as the OCL paper's Table 8 defines it."""
    rows = (
        apply_reference_batch_norm(torch.stack(list(rows)) @ head[0].weight.T, head[1]).relu()
        @ head[3].weight.T
    )
    return apply_reference_batch_norm(rows, head[4]) if len(head) == 5 else rows


def assert_loss_and_gradients_close(loss, expected, leaves, tolerance=2e-3):
    """Compare the values, and the gradients of every leaf. `expected` may be the integer 0."""
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    expected = expected + 0 * sum(leaf.sum() for leaf in leaves)
    torch.testing.assert_close(loss, expected, rtol=tolerance / 10, atol=tolerance / 100)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
        for value in (loss, expected)
    )
    absolute_tolerance = (
        tolerance * 1e-2 * max(gradient.norm() for gradient in expected_gradients)
        + tolerance * 1e-4
    )
    for index, (actual, reference) in enumerate(zip(actual_gradients, expected_gradients)):
        assert (actual - reference).norm() <= tolerance * reference.norm() + absolute_tolerance, (
            index
        )
