"""Text files with one name on each line."""

import io
import re
from collections.abc import Iterator

from mmssod.data.files import open_limited
from mmssod.data.images import IMAGE_SUFFIXES, is_image_name
from mmssod.errors import UserError

_BLOCK_SIZE = 2**20
_IMAGE_AND_LABEL = re.compile(
    rf'(.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))[\s,]+.+\.(?:xml|txt|json)', re.IGNORECASE
)


def iter_line_batches(path: str, keep_blank: bool = False) -> Iterator[list[str]]:
    """Yield batches of lines, stripped of whitespace and surrounding quotes."""
    remainder = ''
    with io.TextIOWrapper(open_limited(path), 'utf-8-sig') as file:
        while True:
            try:
                block = file.read(_BLOCK_SIZE)
            except UnicodeDecodeError:
                block = '\0'
            if '\0' in block:
                raise UserError(f'{path} is not UTF-8 text; save it as UTF-8.')
            *lines, remainder = (remainder + (block or '\n')).split('\n')
            if len(remainder) > _BLOCK_SIZE:
                raise UserError(
                    f'{path} has a line over {_BLOCK_SIZE:,} characters; list one name per line.'
                )
            # Windows' "Copy as path" adds the quotes.
            lines = [
                line[1:-1] if line[:1] == line[-1:] == '"' else line
                for line in map(str.strip, lines)
                if line or keep_blank
            ]
            if lines:
                yield lines
            if not block:
                return


def read_lines(path: str, keep_blank: bool = False) -> list[str]:
    return [line for batch in iter_line_batches(path, keep_blank) for line in batch]


def read_list_entries(path: str) -> list[str]:
    """Return the image names in a list, without comment lines and a label file column."""
    return [
        match[1] if (match := _IMAGE_AND_LABEL.fullmatch(line)) else line
        for line in read_lines(path)
        if not (line.startswith('# ') or (line.startswith('#') and not is_image_name(line)))
    ]
