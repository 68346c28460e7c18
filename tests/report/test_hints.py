import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from mmdet.registry import MODELS

from mmssod.analysis.runs import Run
from mmssod.engine.custom_imports import get_import_directories
from mmssod.engine.filter_hints import FILTER_PARAMETERS
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.commands import format_train_command
from mmssod.report.findings import find_problems
from mmssod.report.pseudo_label_diagnosis import PseudoLabelDiagnosis
from mmssod.utils.registry import get_init_parameters
from tests.report.pages import edit_history

DEFAULT_FILTERS = dict(nesting=dict(type='NestingFilter'), presence=dict(type='PresenceFilter'))


def get_hint(filters, kept_counts, per_class):
    """Return the findings of `semi` with these statistics, a drop in AP and two old warnings."""
    model = dict(Run('semi').config['model'], filters=dict(cls=filters))
    with open('semi/config.dump.py', 'a') as file:
        file.write(f'model = {model!r}\n')
    with edit_history('semi') as records:
        next(record for record in records if record['kind'] == 'val')['AP'] = 0.9
        records[:] = [record for record in records if record['kind'] != 'train']
        statistics = {f'kept/{key}': count for key, count in kept_counts.items()}
        records.append({'kind': 'train', 'step': 6, 'per_class/cls': per_class, **statistics})
        for verb in ('Raise', 'Lower'):
            message = f'A symptom. {verb} the thresholds in model.filters.cls, or lower a weight.'
            records.append(dict(kind='warning', step=4, message=message))
    artifacts = RunArtifacts(Run('semi'), None)
    return ' '.join(map(str, find_problems(artifacts, PseudoLabelDiagnosis(artifacts))))


@pytest.mark.parametrize(
    ('kept_counts', 'per_class', 'expected'),
    [
        ((5, 4, 3), [1, 1, 1], 'Raise model.filters.cls.presence.floor'),
        ((5, 4, 2), [1, 0, 1], 'Lower model.filters.cls.presence.floor'),
        ((5, 4, 0), [0, 0, 0], 'presence filter: lower model.filters.cls.presence.floor'),
        ((0, 0, 0), [0, 0, 0], 'The teacher found no candidate boxes.'),
    ],
)
def test_hint_has_at_most_one_filter_change(runs, kept_counts, per_class, expected):
    counts = dict(zip(['candidates', 'cls.nesting', 'cls.presence'], kept_counts))
    hint = get_hint(DEFAULT_FILTERS, counts, per_class)
    assert expected in hint and 'A symptom.' in hint and 'thresholds' not in hint
    assert hint.count('model.filters') == bool(counts['candidates'])


def test_hint_names_no_parameter_of_custom_filter(runs):
    counts = {'candidates': 5, 'cls.mine': 3}
    hint = get_hint(dict(mine=dict(type='BorderFilter')), counts, [1, 1, 1])
    assert 'model.filters' not in hint and "Lower the pseudo-label term's weight" in hint


@pytest.mark.parametrize('filter_type', FILTER_PARAMETERS)
def test_suggested_parameter_exists(filter_type):
    assert FILTER_PARAMETERS[filter_type][0] in get_init_parameters(MODELS.get(filter_type))


@pytest.mark.parametrize('is_recorded', [True, False])
def test_printed_command_finds_custom_imports(runs, monkeypatch, is_recorded):
    directory = runs / "my $configs's" if is_recorded else runs
    Path(directory, 'my_package').mkdir(parents=True)
    Path(directory, 'my_package/filters.py').touch()
    config = dict(custom_imports=dict(imports=['my_package.filters']))
    with open('semi/config.dump.py', 'a') as file:
        file.write(f'custom_imports = {config["custom_imports"]!r}\n')
    with monkeypatch.context() as patch, edit_history('semi') as records:
        patch.syspath_prepend(directory)
        __import__('my_package.filters')
        records[0].pop('import_directories', None)
        if is_recorded:
            records[0]['import_directories'] = get_import_directories(config)
        del sys.modules['my_package'], sys.modules['my_package.filters']
    command = format_train_command(RunArtifacts(Run('semi'), None), baseline=True)
    # The shell function stands in for the console script, whose `sys.path` lacks the cwd.
    function = f'mmssod() {{ {shlex.quote(sys.executable)} -Pc "import my_package.filters"; }}'
    environment = dict(PATH=os.environ['PATH'])
    assert subprocess.run(['bash', '-c', f'{function}; {command}'], env=environment).returncode == 0
