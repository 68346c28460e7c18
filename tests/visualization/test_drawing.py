import numpy as np
import pytest
from PIL import Image

from mmssod.data.detections import Detections
from mmssod.visualization import drawing

IMAGE, BOXES = np.zeros((60, 200, 3), np.uint8), np.array([[5.0, 20, 190, 50]])


def render_caption(caption):
    return drawing.draw_boxes(IMAGE, BOXES, [caption], [drawing.get_class_color(0)]).tobytes()


@pytest.mark.parametrize('names', [('écrou', 'ècrou'), ('болт', 'винт'), ('螺栓', '螺母')])
def test_non_ascii_captions_of_equal_length_differ(names):
    assert render_caption(names[0]) != render_caption(names[1])


def test_cyrillic_caption_is_not_escaped():
    assert render_caption('ж') != render_caption(r'\u0436')


def test_class_index_replaces_name_that_no_font_covers():
    detections = Detections(np.zeros(1, int), BOXES, np.array([0.5]), np.zeros(1, int))
    rendered = drawing.draw_detections(IMAGE, detections, ['\U0010fffe'])
    assert rendered.tobytes() == render_caption('class 0 0.50')


def test_save_visualization_rescales_boxes_and_keeps_suffix(tmp_path):
    Image.fromarray(IMAGE).save(source := tmp_path / 'a.png')
    for name, factor in ('a.png', 2), ('a.jpg', 1):
        detections = Detections(np.zeros(1, int), BOXES * factor, np.ones(1), np.zeros(1, int))
        size = np.array([200, 60]) * factor
        output_path = tmp_path / 'drawn' / name
        drawing.save_visualization(source, output_path, detections, ['cat'], reference_size=size)
    scaled, unscaled = (Image.open(tmp_path / 'drawn' / name) for name in ('a.png.jpg', 'a.jpg'))
    assert scaled.getbbox() and scaled.tobytes() == unscaled.tobytes()
