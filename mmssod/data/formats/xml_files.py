"""Parsing untrusted XML. libxml2 limits the nesting depth and entity expansion."""

import re
from typing import Any

from mmssod.data.files import read_head
from mmssod.errors import UserError

# Entities are never expanded, which rules out external entities and expansion bombs.
PARSER_OPTIONS: dict[str, Any] = dict(
    resolve_entities=False, remove_blank_text=True, remove_comments=True, collect_ids=False
)
_ROOT_TAG = re.compile(rb'<(annotations?)[\s>/]', re.IGNORECASE)


def read_root_tag(path: str) -> str:
    """Return 'annotation' for a VOC file, 'annotations' for CVAT's, else ''."""
    match = _ROOT_TAG.search(read_head(path).replace(b'\0', b''))
    return match[1].decode().lower() if match else ''


def create_syntax_error(path: str, error: Exception) -> UserError:
    cause = getattr(error, 'msg', None) or error
    return UserError(f'{path} is not valid XML ({cause}); fix it or export it again.')
