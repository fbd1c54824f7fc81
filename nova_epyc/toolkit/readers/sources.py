# SPDX-License-Identifier: Apache-2.0
"""Detects the format of a host's description, and calls its reader."""

import os
import re
import sys

from nova_epyc import errors
from nova_epyc.core.topology import capabilities
from nova_epyc.core.topology import model
from nova_epyc.toolkit.readers import hwloc
from nova_epyc.toolkit.readers import lscpu
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sysfs
from nova_epyc.toolkit.readers import trees
from nova_epyc.toolkit.readers import virsh

CAPTURE = '`virsh capabilities`, `lscpu -e` or `lstopo --of xml`'

# Prompts and the like are short; a format shows itself soon after them.
_HEAD = 1 << 16
_XML_ROOT = re.compile(r'<(capabilities|topology|domainCapabilities)[\s>]')


def load(source: str) -> tuple[model.Host, trees.Tree | None]:
    """Read a libvirt URI, a directory, a file, or ``-`` for standard input.

    :returns: The host, and its files where the source has them.
    """
    if virsh.URI.fullmatch(source):
        return capabilities.read(virsh.capabilities(source)), None
    files: trees.Tree
    if os.path.isdir(source):
        files = trees.Directory(source)
    else:
        data = read_file(source)
        if not trees.is_archive(data):
            return from_bytes(data), None
        files = trees.Archive(trees.unpacked(data))
    return sysfs.read(files), files


def read_file(path: str, limit: int = pasted.MAX_BYTES) -> bytes:
    """Return a file's bytes, or standard input's for ``-``."""
    try:
        if path == '-':
            return pasted.read(sys.stdin.buffer, limit)
        with open(path, 'rb') as stream:
            return pasted.read(stream, limit)
    except OSError as error:
        raise errors.InputError(error.strerror or str(error)) from None


def from_bytes(data: bytes) -> model.Host:
    """Return the host in a file of any text format, compressed or not."""
    try:
        text = pasted.decode(pasted.read(trees.unpacked(data)))
    except trees.UNPACK_ERRORS as error:
        raise errors.TopologyError(
            f'the compressed data is truncated or corrupt: {error}'
        ) from None
    head = text[:_HEAD]
    if root := _XML_ROOT.search(head):
        return _from_xml(text, root[1])
    if re.search(r'^[ \t]*+\{\s*+"', head, re.MULTILINE):
        return lscpu.read_json(text)
    if lscpu.HEADER.search(head):
        return lscpu.read_table(text)
    if not text.strip():
        raise errors.TopologyError('the file is empty')
    if re.search(r'^[ \t]*+Architecture:', head, re.MULTILINE):
        raise errors.TopologyError(
            "lscpu's summary does not say which CPUs share an L3; capture "
            '`lscpu -e` instead'
        )
    raise errors.TopologyError(
        f'not a known format, or its beginning is missing; capture {CAPTURE}'
    )


def _from_xml(text: str, root: str) -> model.Host:
    if root == 'domainCapabilities':
        raise errors.TopologyError(
            'domain capabilities list no CPUs or L3 caches; capture `virsh '
            'capabilities` instead'
        )
    document = pasted.xml_document(text, root)
    if root == 'capabilities':
        return capabilities.read(document)
    return hwloc.read(document)
