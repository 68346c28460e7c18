"""OCL's term, from the images to the loss, against Eq. 3-5."""

import pytest
import torch

from tests.models.helpers import (
    SCENES,
    ReferenceRoIExtractor,
    apply_reference_head,
    assert_loss_and_gradients_close,
    build_perturbed_model,
    cosine_similarity,
    get_valid_indices,
    make_step,
    run_term,
)


def build_contrast_step(shapes, scene, **options):
    term = dict(type='ObjectContrast', hidden_channels=16, channels=8, **options)
    cfg, model = build_perturbed_model('soft_teacher', shapes, model__terms__contrast=term)
    return model, model.terms['contrast'], make_step(cfg, model, scene)


def compute_reference_loss(queries, keys, classes, scores, threshold, include_own_key):
    count, total = len(keys), 0
    for n in range(count):
        w = [  # Eq. 3
            1
            if n == m
            else scores[n] * scores[m]
            if classes[n] == classes[m] and scores[n] > threshold and scores[m] > threshold
            else 0
            for m in range(count)
        ]
        e = [(cosine_similarity(queries[n], key) / 0.07).exp() for key in keys]
        denominator = sum(e[m] for m in range(count) if m != n or include_own_key)
        total += sum(w[m] * (e[m] / denominator).log() for m in range(count)) / sum(
            x > 0 for x in w
        )
    return -total / count  # Eq. 4


@pytest.mark.parametrize(
    ('scene', 'options'),
    [
        *((scene, {}) for scene in SCENES),
        ('one', dict(symmetric=False)),
        ('many', dict(symmetric=False, include_own_key=True)),
        ('many', dict(pair_score=1.0)),
    ],
)
def test_object_contrast_matches_equations(shapes, scene, options):
    model, term, step = build_contrast_step(shapes, scene, jitter=0, **options)
    loss = run_term(term, step).losses['']

    weak = step.pseudo('weak')
    objects = [(i, row) for i, row in get_valid_indices(weak) if weak.scores[i, row] > 0.1]
    assert len(objects) == {'none': 0, 'one': 1, 'many': 5}[scene]

    def extract_features(detector, views):
        extractors = {view: ReferenceRoIExtractor(detector, step.views[view]) for view in views}
        return [extractors[v](i, step.pseudo(v).xyxy[i, row]) for v in views for i, row in objects]

    expected = 0
    if len(objects) > 1:
        num_directions = 2 if options.get('symmetric', True) else 1
        student_features = extract_features(model.student, ['strong', 'strong#2'][:num_directions])
        queries = apply_reference_head(
            term.predictor, apply_reference_head(term.projector, student_features)
        )
        keys = apply_reference_head(
            term.teacher_projector,
            extract_features(model.teacher, ['strong#2', 'strong'][:num_directions]),
        )
        classes, scores = (
            [column[index] for index in objects] for column in (weak.labels, weak.scores)
        )
        settings = options.get('pair_score', 0.7), options.get('include_own_key', False)
        for q, k in zip(queries.chunk(num_directions), keys.chunk(num_directions)):  # Eq. 5
            expected += compute_reference_loss(q, k, classes, scores, *settings) / num_directions
    assert_loss_and_gradients_close(loss, expected, model.parameters())


def test_jitter_is_uniform_and_independent_for_student_and_teacher(shapes):
    _, term, step = build_contrast_step(shapes, [[((0.4, 0.3, 0.6, 0.7), 0, 0.9)] * 500, []])
    prepared = term.prepare(step)
    box = step.pseudo('strong').xyxy[0, 0]
    student, teacher = (
        (regions.xyxy - box) / (box[2:] - box[:2]).tile(2)
        for _, regions in (prepared['queries'][0], prepared['keys'][1])
    )
    for relative_offsets in (student, teacher):
        assert 0.059 < relative_offsets.abs().max() < 0.0601
        torch.testing.assert_close(
            relative_offsets.std(0), torch.full((4,), 0.06 / 3**0.5), rtol=0.1, atol=0
        )
    assert torch.corrcoef(torch.stack([student.flatten(), teacher.flatten()]))[0, 1].abs() < 0.1


def test_objects_outside_either_view_are_excluded(shapes):
    _, term, step = build_contrast_step(shapes, 'many')
    step.views['strong#2'].matrices[0, 0, 2] += 1000
    assert term.prepare(step)['labels'].tolist() == [0, 2]
