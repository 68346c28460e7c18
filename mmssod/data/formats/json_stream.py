"""Streaming the top-level lists of a large JSON object."""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from mmssod.data.files import MAX_NESTING, open_limited
from mmssod.errors import UserError

_BLOCK_BYTES = 2**21
_NON_FINITE_LITERAL = re.compile(rb'(?<=[\s:,\[])-?(NaN|Infinity)(?=\s*[,\]}])')
_KEY = re.compile(rb'"(\w+)"\s*:\s*\[\Z')


def _decode_json(text: bytes, value_type: Any) -> Any:
    """Decode `text` to `value_type`. NaN and Infinity, which Python writes, become null."""
    try:
        return msgspec.json.decode(text, type=value_type, strict=False)
    except msgspec.DecodeError:
        return msgspec.json.decode(
            _NON_FINITE_LITERAL.sub(b'null', text), type=value_type, strict=False
        )


def read_json_file(path: str, value_type: Any, format_name: str, remedy: str) -> Any:
    """Decode a whole file to `value_type`. `format_name` and `remedy` are for the error message."""
    with open_limited(path) as file:
        text = file.read().removeprefix(codecs.BOM_UTF8)
    try:
        return _decode_json(text, value_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f'{path} is not valid {format_name} JSON ({error}); {remedy}.') from None


def read_lists(path: str, item_types: Mapping[str, type]) -> Iterator[tuple[str, list[Any]]]:
    """Yield batches of the items under each top-level key in `item_types`, decoded to its type."""
    for key, text in _iter_item_chunks(path):
        if key in item_types:
            text = b'[' + text.lstrip(b' \t\r\n,') + b']'
            try:
                yield key, _decode_json(text, list[item_types[key]])  # type: ignore[valid-type]
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                cause = re.sub(r' \(byte \d+\)', '', re.sub(r'\$\[\d+\]', f'{key}[]', str(error)))
                raise UserError(
                    f"{path} has an invalid entry in '{key}' ({cause}); fix it or export it again."
                ) from None


def _iter_item_chunks(path: str) -> Iterator[tuple[str, bytes]]:
    """Yield chunks of complete items from each top-level list, with its key."""
    depth, key, text = 0, None, b''
    with open_limited(path) as file:
        while block := file.read(max(_BLOCK_BYTES, len(text))):
            text += block
            if b'\0' in block:
                raise UserError(f'{path} is not UTF-8 text; save it as UTF-8.')
            positions, depth_deltas = _find_brackets(text)
            depths = depth + np.cumsum(depth_deltas)
            if (depths > MAX_NESTING).any():
                raise UserError(f'{path} nests more than {MAX_NESTING} levels deep; flatten it.')
            is_top_level = (depths < 2) | ((depths == 2) & (depth_deltas > 0))
            consumed_offset = 0
            for position, depth in zip(
                positions[is_top_level].tolist(), depths[is_top_level].tolist()
            ):
                if key:
                    yield key, text[consumed_offset:position]
                key_match = _KEY.search(text, consumed_offset, position + 1) if depth == 2 else None
                key, consumed_offset = (
                    key_match[1].decode().lower() if key_match else None,
                    position + 1,
                )
            item_ends = positions[(depths == 2) & (positions >= consumed_offset)]
            if len(item_ends):
                if key:
                    yield key, text[consumed_offset : item_ends[-1] + 1]
                consumed_offset = item_ends[-1] + 1
            text = text[consumed_offset:]
    if depth:
        raise UserError(f'{path} is truncated or is not valid JSON; export it again.')


def _find_brackets(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of the brackets outside strings, and 1 (opening) or -1 for each."""
    if b'\\' in text:
        text = text.replace(b'\\\\', b'__').replace(b'\\"', b'__')
    byte_values = np.frombuffer(text, np.uint8)
    folded_bytes = byte_values | 0x20  # makes [ into { and ] into }
    positions = np.flatnonzero(
        (byte_values == ord('"')) | (folded_bytes == ord('{')) | (folded_bytes == ord('}'))
    )
    is_quote = byte_values[positions] == ord('"')
    positions = positions[~(is_quote | np.logical_xor.accumulate(is_quote))]
    return positions, np.where(folded_bytes[positions] == ord('{'), 1, -1)
