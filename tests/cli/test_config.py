from mmssod.cli import main
from mmssod.config.load import load_config

CONFIG = 'mmssod::small/recommended.py'


def test_output_loads_as_the_merged_config(tmp_path, capsys):
    assert main(['config', CONFIG, '--cfg-options', 'train_cfg.max_iters=7']) == 0
    (path := tmp_path / 'merged.py').write_text(capsys.readouterr().out)
    actual, expected = load_config(path), load_config(CONFIG, {'train_cfg.max_iters': 7})
    assert '_base_' not in path.read_text()
    assert actual.to_dict() == expected.to_dict()
    assert list(actual.model.filters.cls) == list(expected.model.filters.cls)


def test_missing_config_is_an_error(capsys):
    assert main(['config', 'missing.py']) == 1
    assert 'no config file missing.py' in capsys.readouterr().err
