"""Each run's summary: its score, and whether the unlabeled images improved it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mmssod.analysis.runs import Run
from mmssod.data.problems import format_count, format_truncated_list
from mmssod.errors import UserError
from mmssod.evaluation.table import format_score
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.commands import format_train_command
from mmssod.report.comparison import (
    Comparison,
    Gain,
    compare_with_baseline,
    get_incompatibility_reason,
)
from mmssod.report.findings import (
    BURN_IN_HINT,
    WEIGHT_HINT,
    ReportMessage,
    describe_omitted_sections,
    find_problems,
)
from mmssod.report.pseudo_label_diagnosis import PseudoLabelDiagnosis
from mmssod.report.rounds import RoundComparison, compare_rounds, iter_round_pairs

INTERVAL_DISCLAIMER = (
    'The interval covers the sampling of validation images, not the variance of training: repeat '
    'both runs with another randomness.seed to measure that.'
)


@dataclass(frozen=True)
class RunSummary:
    artifacts: RunArtifacts
    comparison: Comparison | None
    round_comparison: RoundComparison | None
    notes: list[ReportMessage]
    problems: list[ReportMessage]
    omissions: list[ReportMessage]

    def __str__(self) -> str:
        notes = [*self.notes, *self.problems, *self.omissions]
        return '\n  '.join([self.artifacts.run.name, *map(str, notes)])


def _describe_score(run: Run) -> ReportMessage:
    if (scores := run.scores) is None:
        return ReportMessage(
            'There is no score yet.', 'The run has not reached its first validation.'
        )
    details = (
        f'That is out of 100, at step {scores["step"]:,}, on '
        f'{format_count(run.start["val"], "validation image")} (evaluator: {scores["evaluator"]}).'
    )
    best_step = run.directory.get_best_step()
    for record in run.validations:
        if record['step'] == best_step != scores['step']:
            details += (
                f' The best checkpoint, which predict and export use, is that of step '
                f'{best_step:,}, with AP {format_score(record["AP"])}.'
            )
    score_text = f'AP {format_score(scores["AP"])} and AP50 {format_score(scores["AP50"])}'
    return ReportMessage(f'The {scores["model"]} scores {score_text}.', details)


def _format_gain(metric: str, gain: Gain) -> str:
    text = f'{format_score(gain.value, "+")} {metric}'
    if gain.significance == 'unknown':
        return text
    return f'{text} (95% interval {format_score(gain.low, "+")} to {format_score(gain.high, "+")})'


def _describe_gain(
    artifacts: RunArtifacts, comparison: Comparison, diagnosis: PseudoLabelDiagnosis
) -> Iterator[ReportMessage]:
    name, gains = comparison.baseline.run.name, comparison.gains
    significance = gains['AP'].significance
    is_matched = comparison.has_verified_labels and not comparison.mismatches
    headline, recommendation = {
        'better': (
            'The unlabeled images helped.' if is_matched else 'The run beats its baseline.',
            '',
        ),
        'worse': (
            'The unlabeled images did harm.' if is_matched else 'The baseline is better.',
            'Check that the unlabeled images look like the labeled ones. '
            + diagnosis.format_suggestions(True, BURN_IN_HINT, WEIGHT_HINT),
        ),
        'noise': (
            'The difference in AP is within the noise.',
            'An interval that includes zero shows neither a gain nor a loss; more validation '
            'images would narrow it.',
        ),
        'unknown': (
            'The difference from the baseline may be noise.',
            'It has no interval, which needs the validation data and the detections of both runs.',
        ),
    }[significance]
    gain_text = ' and '.join(_format_gain(metric, gain) for metric, gain in gains.items())
    sentences = [f"Against the supervised run '{name}' the change is {gain_text}.", recommendation]
    sentences.append('' if significance == 'unknown' else INTERVAL_DISCLAIMER)
    yield ReportMessage(headline, ' '.join(filter(None, sentences)))
    if comparison.mismatches:
        yield ReportMessage(
            'That baseline is not matched:',
            f'{"; ".join(comparison.mismatches)}. So the change need not come from the unlabeled '
            'images. To train the matched one:',
            format_train_command(artifacts, baseline=True),
        )
    elif not is_matched:
        yield ReportMessage(
            'That baseline cannot be verified as matched:',
            'its settings and box counts agree, but mmssod 0.1.0 recorded no digest of the labels. '
            'The change comes from the unlabeled images only if no label was edited between the '
            'two runs.',
        )


def _describe_missing_baseline(
    artifacts: RunArtifacts, baselines: Sequence[RunArtifacts]
) -> ReportMessage:
    headline = 'Whether the unlabeled images helped is not known.'
    incompatibilities = {
        baseline.run.name: get_incompatibility_reason(artifacts, baseline) for baseline in baselines
    }
    for name in (name for name, reason in incompatibilities.items() if reason is None):
        return ReportMessage(headline, f"That needs both this run and '{name}' to have finished.")
    reasons = [
        f"The supervised run '{name}' {reason}. " for name, reason in incompatibilities.items()
    ]
    return ReportMessage(
        headline,
        f'{"".join(reasons)}Train the matched supervised run, and pass both directories to mmssod '
        'report:',
        format_train_command(artifacts, baseline=True),
    )


def _describe_round(artifacts: RunArtifacts, comparison: RoundComparison) -> ReportMessage:
    run, previous, images = artifacts.run, comparison.previous.run, comparison.images
    headline = {
        'better': f"It is better than '{previous.name}'.",
        'worse': f"It is worse than '{previous.name}'.",
        'noise': f"Its difference from '{previous.name}' is within the noise.",
    }[comparison.gains['AP'].significance]
    gain_text = ' and '.join(_format_gain(name, gain) for name, gain in comparison.gains.items())
    image_description = (
        'its validation images'
        if len(images) == run.start['val']
        else f'{len(images):,} of its validation images that neither run was trained on'
    )
    sentences = [
        f'With {run.start["labeled"]:,} labeled images against {previous.start["labeled"]:,}, the '
        f"change is {gain_text}. That is on {image_description}, where '{previous.name}' scores AP "
        f'{format_score(comparison.previous_ap)}.'
    ]
    if new_classes := [name for name in run.classes if name not in images.classes]:
        sentences.append(
            f"The comparison omits {format_truncated_list(new_classes)}, which '{previous.name}' "
            'cannot detect.'
        )
    return ReportMessage(headline, ' '.join([*sentences, INTERVAL_DISCLAIMER]))


def summarize_runs(runs: Sequence[RunArtifacts]) -> list[RunSummary]:
    """Summarize each run, and compare it with its previous round and with its best baseline."""
    baselines = [baseline for baseline in runs if baseline.run.is_baseline]
    previous_rounds = {current: previous for previous, current in iter_round_pairs(runs)}
    summaries = []
    for artifacts in runs:
        notes, diagnosis = [_describe_score(artifacts.run)], PseudoLabelDiagnosis(artifacts)
        comparison = round_comparison = None
        if previous := previous_rounds.get(artifacts):
            try:
                round_comparison = compare_rounds(previous, artifacts)
                notes.append(_describe_round(artifacts, round_comparison))
            except (UserError, OSError) as error:
                headline = f"Whether it is better than '{previous.run.name}' is not known."
                notes.append(ReportMessage(headline, str(error)))
        if not artifacts.run.is_baseline:
            comparison = compare_with_baseline(artifacts, baselines)
            notes += (
                _describe_gain(artifacts, comparison, diagnosis)
                if comparison
                else [_describe_missing_baseline(artifacts, baselines)]
            )
        summaries.append(
            RunSummary(
                artifacts,
                comparison,
                round_comparison,
                notes,
                find_problems(artifacts, diagnosis),
                describe_omitted_sections(artifacts),
            )
        )
    return summaries
