# SPDX-License-Identifier: Apache-2.0
"""Parses XML from outside without expanding anything in it."""

from lxml import etree

from nova_epyc import errors
from nova_epyc.core.topology import cpuset

Element = etree._Element

# hwloc, the wordiest, needs about 12 for each CPU.
_MAX_TAGS = 32 * cpuset.MAX_CPUS


def parse(text: str, root: str) -> Element:
    """Parse a document whose root element must be ``root``."""
    # libxml2 expands entities in attributes whatever it is told.
    if '<!ENTITY' in text:
        raise errors.TopologyError('the XML declares entities')
    if text.count('<') > _MAX_TAGS:
        raise errors.TopologyError(
            f'the XML has more than the limit of {_MAX_TAGS} tags'
        )
    parser = etree.XMLParser(
        # The text is decoded already, whatever its declaration says.
        encoding='utf-8',
        resolve_entities=False,
        no_network=True,
        remove_comments=True,
    )
    try:
        element = etree.fromstring(text.encode(errors='replace'), parser)
    except etree.XMLSyntaxError as error:
        cause = str(error.msg).replace('\n', '')
        raise errors.TopologyError(
            f'the XML is truncated or malformed: {cause}'
        ) from None
    if element.tag != root:
        raise errors.TopologyError(
            f'expected <{root}>, found <{element.tag!s:.40}>'
        )
    return element


def number(element: Element, attribute: str | None = None) -> int:
    """Return the integer in an element's attribute, or else in its text."""
    text = element.get(attribute) if attribute else element.text
    try:
        return int(text or '')
    except ValueError:
        raise errors.TopologyError(
            f'line {element.sourceline}: <{element.tag!s}> needs a number as '
            f'its {attribute or "text"}'
        ) from None
