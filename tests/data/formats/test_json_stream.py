import json
from typing import Any
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.formats import json_stream
from tests.annotation_files import write_file

TEXT = st.text('"\\{}[],: aé', max_size=6) | st.just('images')
VALUES = st.recursive(
    st.integers(0, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=5), VALUES, st.integers(1, 40))
def test_read_lists_matches_json_for_any_block_size(tmp_path_factory, items, other, block_bytes):
    content = dict(before=other, nested=dict(images=[{}]), images=items, after=other)
    path = write_file(
        tmp_path_factory.getbasetemp() / 'lists.json', json.dumps(content, ensure_ascii=False)
    )
    with patch.object(json_stream, '_BLOCK_BYTES', block_bytes):
        batches = list(json_stream.read_lists(path, {'images': Any}))
    assert [item for _, batch in batches for item in batch] == items
