import shutil

from mmssod.apis.train import train_detector
from mmssod.data import frame_cache
from tests.engine.subprocesses import (
    assert_nested_equal,
    load_checkpoint_state,
    train_until_sigterm,
)
from tests.synthetic_videos import make_panning_frames, write_video
from tests.tiny import make_tiny_config


def test_training_on_video_resumes_exactly_after_eviction(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(frame_cache, 'user_cache_path', lambda name: tmp_path / 'cache')
    path = write_video(tmp_path / 'clip.mp4', make_panning_frames(40))

    def make_config(name, **options):
        cfg = make_tiny_config('recommended', shapes, tmp_path / name, **options)
        cfg.data.unlabeled = dict(clip=dict(path=str(path)))
        return cfg

    train_detector(make_config('uninterrupted'))
    train_until_sigterm(make_config('run'), 3)
    [entry] = (tmp_path / 'cache/frames').glob('*-complete')
    shutil.rmtree(entry)
    train_detector(make_config('run', resume=True))
    assert_nested_equal(
        *(load_checkpoint_state(tmp_path / name)['state_dict'] for name in ('run', 'uninterrupted'))
    )
