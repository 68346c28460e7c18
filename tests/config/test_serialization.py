from hypothesis import example, given
from hypothesis import strategies as st
from mmengine import Config

from mmssod.config.serialization import format_assignment

texts = st.text('{}$:\'"\\\n _base.fileDirnameé\udc80')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text('ab-'), inner),
)


@given(values)
@example(['{{ fileDirname }}', '{{{$HOME:x}}}', '{{_base_.a}}', '\\{{', {'a-b': {'if': {}}}])
@example(dict(names=tuple(f'class {number}' for number in range(80))))
def test_assignment_round_trips_through_mmengine(value):
    assert Config.fromstring(format_assignment('value', value), '.py').to_dict()['value'] == value


def test_assignment_wraps_long_values():
    text = format_assignment('data', dict(classes=tuple(f'class {number}' for number in range(80))))
    assert max(map(len, text.splitlines())) <= 100 and text.count('\n') < 20
