import numpy as np

from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.merging import merge_image_sets


def make_image_set(classes, label_by_path):
    """Return a set with one box per image."""
    count = len(label_by_path)
    return ImageSet(
        PackedPaths(map(str, label_by_path)),
        np.full((count, 2), 100, np.int32),
        np.arange(count),
        np.arange(count + 1),
        classes,
        np.tile([0.0, 0, 10, 10], (count, 1)),
        np.array(list(label_by_path.values())),
        np.full(count, 100.0),
        np.zeros(count, bool),
        np.zeros(count, bool),
    )


def get_class_by_path(images):
    return {path: images.classes[label] for path, label in zip(images.paths, images.labels)}


def test_merge_matches_classes_by_name():
    first = make_image_set(('nut', 'bolt'), {'/a.jpg': 0, '/b.jpg': 1})
    second = make_image_set(('pin', 'Nut'), {'/c.jpg': 0, '/d.jpg': 1})
    merged, problems = merge_image_sets([first, second], ['first', 'second'])
    assert merged.classes == ('nut', 'bolt', 'pin') and not problems
    assert merged.labels.tolist() == [0, 1, 2, 0]
    assert merged.ids.tolist() == [0, 1, 2, 3]


def test_later_source_overrides_links_and_copies_but_not_equal_names(tmp_path):
    old, new = tmp_path / 'old', tmp_path / 'new'
    old.mkdir(), new.mkdir()
    names = ('link.jpg', 'copy.jpg', 'other.jpg')
    for name in names:
        (old / name).write_text(name)
    (new / 'link.jpg').symlink_to(old / 'link.jpg')
    (new / 'copy.jpg').write_text('copy.jpg')
    (new / 'other.jpg').write_text('OTHER.jpg')
    first = make_image_set(('nut',), {old / name: 0 for name in names})
    second = make_image_set(('bolt',), {new / name: 0 for name in names})
    merged, problems = merge_image_sets([first, second], ['first', 'second'])
    expected = {str(old / 'other.jpg'): 'nut'} | {str(new / name): 'bolt' for name in names}
    assert get_class_by_path(merged) == expected
    assert [problem.file for problem in problems] == [str(old / name) for name in names[:2]]
    assert 'the annotations of second are used' in problems[0].message


def test_renamed_copy_overrides_but_repeated_content_needs_the_same_name(tmp_path):
    old = {'a.jpg': 'photo', 'blank1.jpg': 'blank', 'blank2.jpg': 'blank'}
    new = {'renamed.jpg': 'photo', '1a2b3c4d-blank1.jpg': 'blank', 'blank3.jpg': 'blank'}
    for name, content in (old | new).items():
        (tmp_path / name).write_text(content)
    sets = [make_image_set(('nut',), {tmp_path / name: 0 for name in item}) for item in (old, new)]
    merged, problems = merge_image_sets(sets, ['first', 'second'])
    assert list(merged.paths) == [str(tmp_path / name) for name in ('blank2.jpg', *new)]
    assert len(problems) == 2
