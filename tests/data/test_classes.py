import pytest

from mmssod.data.classes import find_classes, match_classes, validate_class_names
from mmssod.errors import UserError


@pytest.mark.parametrize(
    'names, target, expected',
    [
        (['dog', 'CAT'], ['Cat', 'Dog'], [1, 0]),
        (['cafe\u0301 ', 'STRASSE'], ['straße', 'café'], [1, 0]),
        (['a', 'A'], ['A', 'a'], [1, 0]),
        (['Cat', 'cat'], ['cat'], [-1, 0]),
        (['CAT', 'DOG'], ['Cat', 'cat', 'dog'], [-1, 2]),
    ],
)
def test_find_classes_ignores_case_unless_ambiguous(names, target, expected):
    assert find_classes(names, target).tolist() == expected


def test_match_classes_error_lists_both_class_lists():
    assert match_classes(['B', 'a'], ['a', 'b']).tolist() == [1, 0]
    with pytest.raises(UserError, match=r"\(cat, dogs\).*\(dog, cat\). Did you mean 'dog'"):
        match_classes(['cat', 'dogs'], ['dog', 'cat'])


def test_class_names_are_normalized_and_validated():
    assert validate_class_names('classes', 'cat') == ('cat',)
    assert validate_class_names('classes', [0, 1]) == ('0', '1')
    for invalid_names in ([], ['a', 'a'], [['a']], {'a', 'b'}):
        with pytest.raises(UserError, match='classes'):
            validate_class_names('classes', invalid_names)
