# SPDX-License-Identifier: Apache-2.0
"""Reads text as people save and paste it."""

import json
import re
from typing import IO, Any, cast

from nova_epyc import errors

MAX_BYTES = 64 << 20

_TERMINAL_CODES = re.compile(
    r'\x1b(?:\[[0-9;?]{0,32}[A-Za-z]|\][^\x07\n]{0,256}\x07)'
)


def read(stream: IO[bytes], limit: int = MAX_BYTES) -> bytes:
    """Return all of a stream, or raise InputError past ``limit`` bytes."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise errors.InputError(f'larger than the limit of {limit >> 20} MiB')
    return data


def decode(data: bytes) -> str:
    """Return bytes as text with plain newlines and no terminal codes."""
    text = data.decode(json.detect_encoding(data), errors='replace')
    for old, new in ('\r\n', '\n'), ('\r', '\n'), ('\xa0', ' '):
        text = text.replace(old, new)
    # Ctrl-Z ends a file that was joined with DOS's copy.
    text = text.replace('\ufeff', '').rstrip('\x1a')
    return _TERMINAL_CODES.sub('', text)


def json_object(text: str) -> dict[str, Any]:
    """Return the JSON object in a text, ignoring prompt lines around it."""
    start = re.search(r'^[ \t]*+\{', text, re.MULTILINE)
    if not start:
        raise errors.InputError('not a JSON object')
    decoder = json.JSONDecoder()
    try:
        value, end = decoder.raw_decode(text, start.end() - 1)
    except (ValueError, RecursionError) as error:
        raise errors.InputError(
            f'the JSON is truncated or malformed: {error}'
        ) from None
    if re.search(r'^[ \t]*+[{}]', text[end:], re.MULTILINE):
        raise errors.InputError('more JSON follows the first object')
    return cast(dict[str, Any], value)


def xml_document(text: str, root: str) -> str:
    """Return the XML in a text, without the prompt lines around it."""
    start = re.search(rf'<\?xml\s|<!DOCTYPE\s|<{root}[\s>]', text)
    closing = f'</{root}>'
    end = text.rfind(closing)
    return text[
        start.start() if start else 0 : end + len(closing) if end > 0 else None
    ]
