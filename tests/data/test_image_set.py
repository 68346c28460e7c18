from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.image_set import PackedPaths


@given(st.lists(st.text('a/é猫\udcff'), min_size=1))
def test_paths_supports_iteration_and_indexing(names):
    paths = PackedPaths(names)
    assert list(paths) == [paths[index] for index in range(len(paths))] == names
    assert paths[-1] == names[-1]


def test_paths_spans_several_batches():
    names = list(map(str, range(20_000)))
    assert list(PackedPaths(iter(names))) == names
