"""Problems detected in a run, each with a remedy."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mmssod.analysis.runs import Run
from mmssod.data.load import MIN_VAL_IMAGES
from mmssod.data.problems import format_count, format_truncated_list
from mmssod.evaluation.table import format_score
from mmssod.report.artifacts import MissingDataError, RunArtifacts
from mmssod.report.commands import format_train_command
from mmssod.report.pseudo_label_diagnosis import PseudoLabelDiagnosis

MAX_SIMILAR_WARNINGS, MAX_LISTED_CLASSES = 3, 8
MIN_AP_RATIO, MIN_AP_GAP = 0.9, 0.01  # A drop in AP is reported if it exceeds both.
MIN_AP50 = 0.05
BURN_IN_HINT = 'lengthen model.burn_in'
WEIGHT_HINT = "lower the pseudo-label term's weight"


@dataclass(frozen=True)
class ReportMessage:
    """A message of the report: a headline, optional details and an optional shell command."""

    headline: str
    details: str = ''
    command: str = ''

    def __str__(self) -> str:
        return f'{self.headline} {self.details}'.strip() + (
            f'\n    {self.command}' if self.command else ''
        )


def _is_significantly_lower(score: float, reference_score: float) -> bool:
    return score < MIN_AP_RATIO * reference_score and reference_score - score > MIN_AP_GAP


def _check_progress(artifacts: RunArtifacts) -> Iterator[ReportMessage]:
    run = artifacts.run
    if not run.is_finished:
        yield ReportMessage(
            'The run has not finished.',
            f'Its records end at step {run.last_step:,} of {run.start["max_iters"]:,}. If it is '
            'no longer running, resume it:',
            format_train_command(artifacts, baseline=False),
        )
    elif not run.is_baseline and run.last_step <= run.start['burn_in']:
        yield ReportMessage(
            'No unlabeled image was used.',
            f'The run ended within its {run.start["burn_in"]:,} steps of burn-in: lower '
            'model.burn_in or raise train_cfg.max_iters.',
        )


def _drop_filter_hint(message: str) -> str:
    """Drop a warning's advice on filters, which the findings give for the run as a whole."""
    first_sentence, *other_sentences = re.split(r'(?<=\.) ', message)
    return ' '.join(
        [
            first_sentence,
            *(sentence for sentence in other_sentences if 'model.filters' not in sentence),
        ]
    )


def _summarize_warnings(run: Run) -> Iterator[ReportMessage]:
    """List the training warnings. There can be thousands, so similar ones are only counted."""
    groups = defaultdict(list)
    for record in run.warnings:
        groups[tuple(re.sub(r'\d', '', record['message']).split()[:3])].append(record)
    for records in groups.values():
        for record in records[:MAX_SIMILAR_WARNINGS]:
            yield ReportMessage(
                f'Warning at step {record["step"]:,}:', _drop_filter_hint(record['message'])
            )
        if len(records) > MAX_SIMILAR_WARNINGS:
            remainder = format_count(len(records) - MAX_SIMILAR_WARNINGS, 'more warning')
            yield ReportMessage(
                f'{remainder} of that kind.', "The run's history.jsonl lists them all."
            )


def _check_scores(run: Run, diagnosis: PseudoLabelDiagnosis) -> Iterator[ReportMessage]:
    if run.start['val'] < MIN_VAL_IMAGES:
        yield ReportMessage(
            f'The validation set is too small: {format_count(run.start["val"], "image")}.',
            f'All scores have a high variance. Label {MIN_VAL_IMAGES} or more for validation.',
        )
    if run.scores is None:
        return
    last_ap, step = run.scores['AP'] or 0, run.scores['step']
    if unscored_classes := [
        name for name, scores in run.scores['per_class'].items() if scores['AP'] is None
    ]:
        yield ReportMessage(
            f'AP is undefined for {format_truncated_list(unscored_classes, MAX_LISTED_CLASSES)}.',
            'The validation images contain no such box: add some that do.',
        )
    best_record = max(run.validations, key=lambda record: record['AP'] or 0, default=None)
    if best_record and _is_significantly_lower(last_ap, best_record['AP'] or 0):
        hint = (
            'It is probably overfitting: lower train_cfg.max_iters, or label more images.'
            if not run.set_names or diagnosis.has_no_candidates
            else 'The student may be learning wrong pseudo-labels. '
            + diagnosis.format_suggestions(True, f'{WEIGHT_HINT} or the learning rate')
        )
        yield ReportMessage(
            'The last score is well below the best.',
            f'AP fell from {format_score(best_record["AP"])} at step {best_record["step"]:,} to '
            f'{format_score(last_ap)}. ' + hint,
        )
    elif run.is_finished and (run.scores['AP50'] or 0) < MIN_AP50:
        yield ReportMessage(
            'The model has a very low AP50.',
            'Inspect the annotations with mmssod check, then raise train_cfg.max_iters, or '
            'data.scale if the objects are small.',
        )
    teacher_ap, student_ap = (
        run.get_curve(role, 'AP').get(step) for role in ('teacher', 'student')
    )
    if (
        teacher_ap is not None
        and student_ap is not None
        and _is_significantly_lower(teacher_ap, student_ap)
    ):
        yield ReportMessage(
            'The teacher lags behind the student.',
            f'Their APs are {format_score(teacher_ap)} and {format_score(student_ap)}: train for '
            'longer, or lower default_hooks.ema.keep so that the teacher follows sooner.',
        )


def _check_pseudo_labels(
    artifacts: RunArtifacts, diagnosis: PseudoLabelDiagnosis
) -> Iterator[ReportMessage]:
    if diagnosis.has_no_candidates:
        yield ReportMessage(
            'The teacher found no candidate boxes.',
            'In the last quarter of pseudo-labeling it gave the filters nothing to select from. '
            f'Check that the unlabeled images contain the objects; then {BURN_IN_HINT}, or label '
            'more images.',
        )
        return
    for name, filter_name in diagnosis.blocking_filters.items():
        yield ReportMessage(
            f"The set '{name}' is empty.",
            f'In the last quarter of pseudo-labeling no box passed its {filter_name} filter: '
            f'{diagnosis.describe_filter_relaxation(name)}, or {BURN_IN_HINT}.',
        )
    if names := diagnosis.absent_classes:
        yield ReportMessage(
            f'No pseudo-labels of {format_truncated_list(names, MAX_LISTED_CLASSES)} were kept',
            'in the last quarter of pseudo-labeling, so any such objects in the unlabeled '
            'images were not pseudo-labeled. '
            + diagnosis.format_suggestions(False, 'label more of them', BURN_IN_HINT),
        )
    (precision, recall), thresholds = diagnosis.quality, artifacts.thresholds.values()
    if diagnosis.has_low_precision:
        yield ReportMessage(
            'Most pseudo-labels are probably wrong.',
            f"On validation images {precision:.0%} of the teacher's boxes above "
            f'{max(thresholds):g} are correct. '
            + diagnosis.format_suggestions(True, BURN_IN_HINT, 'label more images'),
        )
    elif diagnosis.has_low_recall:
        yield ReportMessage(
            'The pseudo-labels miss most objects.',
            f"On validation images the teacher's boxes above {min(thresholds):g} find "
            f'{recall:.0%} of them. ' + diagnosis.format_suggestions(False, BURN_IN_HINT),
        )


def find_problems(artifacts: RunArtifacts, diagnosis: PseudoLabelDiagnosis) -> list[ReportMessage]:
    run = artifacts.run
    return [
        *_check_progress(artifacts),
        *_summarize_warnings(run),
        *_check_scores(run, diagnosis),
        *_check_pseudo_labels(artifacts, diagnosis),
    ]


def describe_omitted_sections(artifacts: RunArtifacts) -> list[ReportMessage]:
    """Describe the sections that the page omits, grouped by cause."""
    sections = defaultdict(list)
    hint = " Pass --data-root DIR with the run's original data."
    for names, error in artifacts.omissions:
        reason = str(error) + (hint if isinstance(error, MissingDataError) else '')
        for name in names:
            sections[reason].append(name)
    return [
        ReportMessage(f'Omitted: {"; ".join(names)}.', reason) for reason, names in sections.items()
    ]
