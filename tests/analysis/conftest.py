import json

import pytest


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """Return a writer of run directories. `ap` is the last AP, or one for each 100 steps."""
    monkeypatch.chdir(tmp_path)

    def write_run(name, ap, fold=1, extra='', evaluators=('COCO',), finished=True, batch=8):
        directory = tmp_path / name
        directory.mkdir(parents=True)
        (directory / 'config.dump.py').write_text(
            f"data = dict(fold={fold}, root='data')\nrandomness = dict(seed=0)\n"
            f'work_dir = {name!r}\n{extra}'
        )
        records = [dict(kind='start', step=0, val=50, max_iters=100, batch_size=batch)]
        for position, value in enumerate(ap if isinstance(ap, list) else [ap], 1):
            scores = [
                dict(model=model, evaluator=evaluator, AP=score, AP50=2 * score, AP75=score / 2)
                for model, factor in (('teacher', 1), ('student', 0.5))
                for index, evaluator in enumerate(evaluators)
                for score in [value * factor + index / 10]
            ]
            records.append(dict(kind='val', step=100 * position, AP=value, all=scores))
        (directory / 'history.jsonl').write_text(''.join(json.dumps(r) + '\n' for r in records))
        if finished:
            (directory / 'metrics.json').write_text(
                json.dumps({**scores[0], 'all': scores, 'step': 100 * position})
            )
        return directory

    return write_run
