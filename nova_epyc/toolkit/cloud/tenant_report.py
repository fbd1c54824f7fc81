# SPDX-License-Identifier: Apache-2.0
"""An audit's result for one tenant: what was checked, and what holds.

Every sentence is written here, and none is taken from a finding, so that it
can name no host and no other tenant's guest.
"""

import collections
from collections.abc import Collection, Iterable, Iterator
import enum
from typing import NamedTuple

from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.toolkit.cloud import audit
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.audit import FindingCode

_UNITS = {
    Level.CCD: 'whole CCDs',
    Level.CCX: 'whole L3 caches',
    Level.CORE: 'whole cores',
    Level.AUTO: 'whole cores',
    Level.THREAD: 'the CPUs of its pinned vCPUs',
}
_MESSAGES = {
    'flavor': 'Its flavor is valid, and its host can honour it.',
    'units': 'It owns {units}.',
    'exclusive': 'No other guest is pinned to a CPU that it owns.',
    'shape': 'The CPU topology that it is shown keeps its promises.',
    'encryption': 'It is set up with encrypted memory.',
    'pins': "It runs on the CPUs that Nova's record names.",
    'other': 'The audit has no other finding about it.',
}
_CHECK_OF = {
    FindingCode.BAD_FLAVOR: 'flavor',
    FindingCode.STOCK_HOST: 'flavor',
    FindingCode.UNIT_NOT_OWNED: 'units',
    FindingCode.NOT_DEDICATED: 'units',
    FindingCode.NOT_ACCOUNTED: 'units',
    FindingCode.SHARED_UNIT: 'exclusive',
    FindingCode.FALSE_SHAPE: 'shape',
    FindingCode.UNENCRYPTED: 'encryption',
    FindingCode.PIN_DIFFERS: 'pins',
}


class Verdict(enum.StrEnum):
    HOLDS = 'holds'
    FAILS = 'fails'
    NOT_CHECKED = 'not checked'
    NOT_PROMISED = 'not promised'


class CheckResult(NamedTuple):
    #: None for a result that concerns all guests.
    guest: str | None
    check: str
    result: Verdict
    message: str
    #: The code of the finding, if the check fails.
    code: FindingCode | None = None


def check_results(
    guests: Iterable[tuple[inventory.ComputeNode | None, inventory.Guest]],
    findings: Iterable[audit.Finding],
    domains: Collection[str],
) -> Iterator[CheckResult]:
    """Yield the result of each check of a tenant's (host, guest) pairs.

    :param domains: The ids of the running domains that were audited.
    """
    codes: dict[str | None, set[FindingCode]] = collections.defaultdict(set)
    for finding in findings:
        # A guest in another's unit breaks the promise to the unit's owner.
        codes[finding.owner or finding.guest].add(finding.code)
    once = {guest.id: (host, guest) for host, guest in guests}
    for host, guest in once.values():
        if host is None or guest.move:
            why = 'It is moving.' if host else 'It is on no host.'
            yield CheckResult(guest.id, 'all', Verdict.NOT_CHECKED, why)
        else:
            yield from _of_guest(
                host, guest, codes[guest.id], guest.id in domains
            )
    if FindingCode.UNREACHABLE_CELL in codes[None]:
        yield CheckResult(
            None,
            'all',
            Verdict.NOT_CHECKED,
            'A part of the cloud did not answer, so servers may be missing.',
            FindingCode.UNREACHABLE_CELL,
        )


def _of_guest(
    host: inventory.ComputeNode,
    guest: inventory.Guest,
    codes: Collection[FindingCode],
    has_domain: bool,
) -> Iterator[CheckResult]:
    spec = guest.flavor.spec
    # Each check that applies, and whether it could be made.
    made = {}
    if spec.is_ours:
        readable = FindingCode.BAD_FLAVOR not in codes
        mapped = readable and not host.ledger.allocator.fault
        made['flavor'] = mapped or not spec.needs_driver
        if spec.pins_l3:
            mapped = mapped and host.host_map.offers_l3
            made |= {'units': mapped, 'exclusive': mapped}
            made['shape'] = mapped and guest.shape is not None
        if spec.sev:
            made['encryption'] = readable
    if guest.assignment.pinned:
        made['pins'] = has_domain

    units = _UNITS[spec.level or Level.THREAD]
    for check, template in _MESSAGES.items():
        message = template.format(units=units)
        failed = sorted(c for c in codes if _CHECK_OF.get(c, 'other') == check)
        for code in failed:
            yield CheckResult(guest.id, check, Verdict.FAILS, message, code)
        if check in made and not failed:
            result = Verdict.HOLDS if made[check] else Verdict.NOT_CHECKED
            yield CheckResult(guest.id, check, result, message)
    if not spec.pins_l3:
        why = 'Its flavor asks for no CPU isolation.'
        yield CheckResult(guest.id, 'exclusive', Verdict.NOT_PROMISED, why)
