# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc flavor check``."""

import argparse
import collections
from collections.abc import Iterator, Mapping, Sequence
import copy
from typing import Any

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import flavor_report
from nova_epyc.cmd import flavors
from nova_epyc.cmd import hosts
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.counting import FitCounter
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import model
from nova_epyc.toolkit.advice import assumptions
from nova_epyc.toolkit.advice import flavor_advice
from nova_epyc.toolkit.advice import flavor_review
from nova_epyc.toolkit.advice import preparation
from nova_epyc.toolkit.advice.trial import Trial
from nova_epyc.toolkit.catalogue import entries
from nova_epyc.toolkit.cloud import inventory

_FLEET = ('2x7742', '2x7763', '2x9654', '2x9754', '2x9755')
_BARE_METAL = {
    'pinning': 'bare-metal',
    'code': 'bare-metal',
    'reason': 'it is a bare-metal flavor, so it is tried on no host',
}
_LISTS = ('live_migrates_to', 'obstacles', 'advice', 'assumed')


class FlavorCheck(base.Lister):
    """Show what flavors cost, and look like, on several kinds of host."""

    EPILOG = (
        'The exit status is 1 if a flavor fits on none of them, or if one of '
        'several flavors is faulty.'
    )
    COLUMNS = (
        *('host', 'fits', 'used', 'fenced', 'ccxs', 'guests', 'shape'),
        *('live_migrates_to', 'obstacles', 'advice', 'code', 'reason'),
        *('flavor', 'vcpus', 'ram', 'pinning', 'cells', 'assumed'),
        *('host_memory_gib', 'host_huge_pages_gib', 'memory_bound'),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            'flavor', metavar='FLAVOR', help=f'{flavors.HELP}; can be repeated'
        )
        parser.add_argument(
            'sources',
            nargs='*',
            default=(),
            metavar='SOURCE',
            help=f'{hosts.SOURCE_HELP} (default: {" ".join(_FLEET)})',
        )
        flavors.add_image(parser)
        parser.add_argument(
            '--windows',
            choices=list(flavor_advice.WINDOWS),
            help='warn of more sockets than this edition can use (default: '
            'pro, for an image with os_type=windows)',
        )
        hosts.add_options(parser)
        hosts.add_preparation(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        more = list(filter(flavors.is_flavor, args.sources))
        sources = [each for each in args.sources if each not in more]
        image = flavors.image(args)
        catalogue = _usable(flavors.catalogue([args.flavor, *more]), image)
        windows = flavor_advice.windows_edition(image, args.windows)
        fleets = _Fleets(sources or _FLEET, args)

        rows = []
        named = list(zip(_unique_names(catalogue), catalogue, strict=True))
        for name, entry in self.progress(named, 'flavors'):
            blank: dict[str, Any] = dict.fromkeys(self.COLUMNS)
            blank |= {key: [] for key in _LISTS}
            blank |= {'flavor': name, 'fits': False, 'guests': 0}
            if isinstance(entry, entries.BadFlavor):
                fault = {'code': 'bad-flavor', 'reason': entry.reason}
                rows.append(blank | fault)
                continue
            request = entry.request(image)
            if flavor_review.is_bare_metal(request):
                size = {'vcpus': entry.vcpus, 'ram': entry.memory_mib}
                rows.append(blank | size | _BARE_METAL)
                continue
            fleet = fleets.prepared_for(request)
            with_more_memory = fleets.prepared_for(request, more_memory=True)
            for source, host in fleet.items():
                trial = Trial(entry, image, host)
                review = flavor_review.review(trial, fleet, windows)
                most = FitCounter(request).count(with_more_memory[source])
                own = {
                    'host': source,
                    'memory_bound': most > review.guests > 0,
                }
                rows.append(blank | own | _row(trial, review))
        fine = {
            row['flavor']
            for row in rows
            if row['fits'] or row['code'] == _BARE_METAL['code']
        }
        return base.Report(
            flavor_report.text(rows, fleets.assumed()),
            rows,
            int(len(fine) < len(catalogue)),
        )


class _Fleets:
    """Sets up the hosts for each flavor, as if it were their only one."""

    def __init__(
        self, sources: Sequence[str], args: argparse.Namespace
    ) -> None:
        self._args = args
        self._hosts = {source: hosts.load(source, args) for source in sources}
        self._prepared: dict[object, Mapping[str, Ledger]] = {}

    def assumed(self) -> dict[str, list[str]]:
        return {
            source: list(assumptions.of_host(host))
            for source, (host, _) in self._hosts.items()
        }

    def prepared_for(
        self, request: Request, *, more_memory: bool = False
    ) -> Mapping[str, Ledger]:
        pinned = bool(request.pinned_vcpus)
        pages = frozenset(cell.page_size for cell in request.cells)
        key = pinned, pages, request.needs.encryption, more_memory
        if key not in self._prepared:
            self._prepared[key] = {
                source: preparation.with_sev_of(
                    self._prepare(host, request, more_memory), tree
                )
                for source, (host, tree) in self._hosts.items()
            }
        return self._prepared[key]

    def _prepare(
        self, host: model.Host, request: Request, more_memory: bool
    ) -> Ledger:
        args = copy.copy(self._args)
        if not request.pinned_vcpus and args.cpu_dedicated_set is None:
            args.cpu_dedicated_set = ''
        if more_memory:
            kib = sum(
                n.memory_kib for n in hosts.with_memory(host, args).nodes
            )
            args.memory, args.huge_pages = 3 * (kib >> 20) + 1, None
        return hosts.prepare(host, args, [request])


def _usable(
    catalogue: Sequence[entries.Entry], image: inventory.Image
) -> list[entries.Entry]:
    """Check each flavor against the image, and return all the entries.

    :raises InputError: if every flavor is bad.
    """
    checked = [entries.checked(each, image) for each in catalogue]
    names = collections.defaultdict(list)
    for each in checked:
        if not isinstance(each, entries.BadFlavor):
            return checked
        names[each.reason].append(each.name)
    raise errors.InputError(
        '; '.join(f'{", ".join(who)}: {why}' for why, who in names.items())
    )


def _unique_names(catalogue: Sequence[entries.Entry]) -> Iterator[str]:
    """Yield each flavor's name, numbered if an earlier one has it too."""
    seen: set[str] = set()
    for each in catalogue:
        name, number = each.name, 1
        while name in seen:
            number += 1
            name = f'{each.name} ({number})'
        seen.add(name)
        yield name


def _pinning(request: Request) -> str:
    if request.spec.level:
        return str(request.spec.level)
    if not request.pinned_vcpus:
        return 'shared'
    return 'mixed' if request.mixed else 'dedicated'


def _row(trial: Trial, review: flavor_review.Review) -> dict[str, Any]:
    request = trial.request
    layout = trial.host.host_map.host
    assert layout is not None
    memory_gib, huge_gib = preparation.memory_gib(trial.host)
    row = {
        'vcpus': request.vcpus,
        'ram': request.memory_mib,
        'pinning': _pinning(request),
        'advice': list(review.advice),
        'assumed': [*assumptions.of_host(layout), *review.assumed],
        'host_memory_gib': round(memory_gib),
        'host_huge_pages_gib': int(huge_gib),
    }
    if isinstance(review.outcome, Refusal):
        refusal = review.outcome
        return row | {'code': str(refusal.code), 'reason': refusal.message}
    placed, shape = review.outcome
    return row | {
        'fits': True,
        'used': placed.owned.bit_count() - placed.fenced,
        'fenced': placed.fenced,
        # Nova's own choice of CPUs is not modelled.
        'ccxs': placed.span(layout) if request.spec.pins_l3 else None,
        'cells': len(placed.cells),
        'guests': review.guests,
        'shape': 'x'.join(map(str, shape)),
        'live_migrates_to': [n for n, why in review.live.items() if not why],
        'obstacles': [f'{n}: {why}' for n, why in review.live.items() if why],
    }
