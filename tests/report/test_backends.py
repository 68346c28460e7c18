from mmengine.registry import VISBACKENDS
from mmengine.visualization import BaseVisBackend

from mmssod.analysis.runs import Run
from mmssod.apis.train import train_detector
from tests.tiny import make_tiny_config


@VISBACKENDS.register_module()
class RecordingBackend(BaseVisBackend):
    experiment = None
    scalars = {}  # noqa: RUF012

    def _init_env(self):
        pass

    def add_scalars(self, scalar_dict, step=0, file_path=None, **kwargs):
        for name, value in scalar_dict.items():
            self.scalars.setdefault(name, {})[step] = value


def test_backends_receive_reported_metrics(shapes, tmp_path):
    options = dict(default_hooks__logger__interval=2, train_cfg__val_interval=3)
    cfg = make_tiny_config('soft_teacher', shapes, tmp_path, **options)
    cfg.visualizer.vis_backends = [dict(type='RecordingBackend')]
    train_detector(cfg)
    run, received = Run(tmp_path, 'run'), RecordingBackend.scalars
    for role in ('teacher', 'student'):
        for metric in ('AP', 'AP50'):
            assert received[f'{role}/{metric}'] == run.get_curve(role, metric)
    assert list(received['teacher/AP']) == [3, 6] and list(received['loss']) == [2, 4, 6]
    for key in ('loss', 'kept/reg.jitter'):
        assert received[key] == dict(zip(*run.get_series(key)))
    steps, kept = run.get_series('per_class/cls')
    assert kept.any()
    for label, name in enumerate(run.classes):
        assert received[f'per_class/cls/{name}'] == dict(zip(steps, kept[:, label]))
        assert received[f'AP/{name}'][6] == run.scores['per_class'][name]['AP']
