import numpy as np
import pytest
from PIL import Image

from mmssod.apis import browse
from mmssod.cli import main
from mmssod.config.load import load_config
from mmssod.data.load import load_data
from mmssod.data.shapes import generate_shapes_dataset

CONFIG = 'mmssod::demo.py'


@pytest.fixture
def run_browse(tmp_path):
    """Browse images that are black outside their annotated boxes, and white inside."""
    generate_shapes_dataset(root := tmp_path / 'data', labeled=3, unlabeled=1, val=1)
    images = load_data(load_config(CONFIG, data_root=root).data, ['labeled']).labeled
    for index, path in enumerate(images.paths):
        image = Image.new('RGB', tuple(images.sizes[index]))
        for box in images.boxes[images.get_rows(index)].round().astype(int).tolist():
            image.paste('white', box)
        image.save(path)
    arguments = ['browse', CONFIG, '--data-root', str(root), '-o', str(tmp_path / 'views')]
    return lambda *options: main([*arguments, '-n', '2', *options])


@pytest.mark.parametrize('options', [[], ['--cfg-options', 'data.tiling.size=48']])
def test_boxes_align_with_view_pixels(run_browse, tmp_path, monkeypatch, options):
    calls, draw_boxes = [], browse.draw_boxes
    monkeypatch.setattr(browse, 'draw_boxes', lambda *args: calls.append(args) or draw_boxes(*args))
    assert run_browse(*options) == 0
    names = [path.stem.rpartition('_')[2] for path in (tmp_path / 'views').iterdir()]
    assert sorted(names) == sorted(['labeled', 'strong', 'weak'] * 2)
    # The other views change the colors.
    weak_calls = calls[list(load_config(CONFIG).views).index('weak') :: 3]
    means = [
        pixels[y1:y2, x1:x2].mean()
        for pixels, boxes, *_ in weak_calls
        for x1, y1, x2, y2 in np.rint(boxes).astype(int)
    ]
    assert means and min(means) > 220


def test_existing_files_are_kept_without_force(run_browse, tmp_path, capsys):
    assert run_browse() == 0
    (path := min((tmp_path / 'views').iterdir())).write_text('edited')
    assert run_browse() == 1
    assert '--force' in capsys.readouterr().err and path.read_text() == 'edited'
    assert run_browse('--force') == 0
    assert Image.open(path).format == 'JPEG'
