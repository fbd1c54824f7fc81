# SPDX-License-Identifier: Apache-2.0
"""One host with PCI devices, against ``NUMATopologyFilter`` on the same."""

from collections.abc import Iterator, Sequence
import contextlib
import copy
import itertools
import signal
import time
from typing import Any, NamedTuple
import uuid

from nova import objects
from nova.pci import stats
from nova.scheduler import weights

from benchmarks import report
from benchmarks import speed
from benchmarks import timing
from benchmarks import workloads
from nova_epyc.scheduler import fitting
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import nova_view

REPEATS = 3
TARGET = 0.05
#: Seconds of CPU after which Nova's filter is stopped.
TIME_LIMIT = 1.0
POLICIES = ('required', 'legacy', 'socket', 'preferred')
HOSTS = {
    '2 x 7763, L3 as NUMA': ('2x7763', 'l3'),
    '2 x 7742, L3 as NUMA': ('2x7742', 'l3'),
    '2 x 9654, NPS4': ('2x9654', '4'),
    '2 x 7763, NPS1': ('2x7763', '1'),
}


class Case(NamedTuple):
    cells: int
    gpus: int
    policy: str = 'required'
    nics: int = 0
    physnets: bool = False
    unequal: bool = False
    #: Whether Placement has chosen the devices.
    allocated: bool = False
    #: The share of the host's CPUs that is in use.
    used: float = 0.0

    def __str__(self) -> str:
        words = (
            f'{self.cells}{" unequal" * self.unequal} '
            f'cell{"s" * (self.cells > 1)}',
            f'{self.gpus} GPU{"s" * (self.gpus != 1)}',
            self.nics and f'{self.nics} NIC{"s" * (self.nics > 1)}',
            self.gpus and self.policy,
            self.physnets and '2 physnets',
            self.allocated and 'in Placement',
            self.used and f'{self.used:.0%} full',
        )
        return ', '.join(word for word in words if word)


NAMED = (
    ('2 x 7763, L3 as NUMA', Case(4, 4)),
    ('2 x 7763, L3 as NUMA', Case(8, 8)),
    ('2 x 7763, L3 as NUMA', Case(4, 8)),
    ('2 x 7763, L3 as NUMA', Case(8, 4, nics=4)),
    ('2 x 9654, NPS4', Case(4, 8, 'socket')),
    ('2 x 7763, NPS1', Case(1, 1)),
    ('2 x 7763, NPS1', Case(1, 0)),
)


class Timed(NamedTuple):
    ours: float
    passed: bool
    novas: float
    #: Whether Nova's filter passed the host, or None if it was stopped.
    nova_passed: bool | None


def _host(name: str, used: float) -> Any:
    """Make a ``HostState`` with 8 GPUs and 8 NICs, spread evenly."""
    part, nps = HOSTS[name]
    kind = workloads.host(part, kept='', nps=nps)
    [state] = speed.states_of([kind], 1, used)
    cells = state.numa_topology.cells
    state.pci_stats = stats.PciDeviceStats(state.numa_topology)
    state.pci_stats.pools = [
        {
            'product_id': 'nic' if slot % 2 else 'gpu',
            'vendor_id': 'any',
            'dev_type': 'type-PCI',
            'numa_node': cells[slot * len(cells) // 16].id,
            'address': f'0000:{slot:02x}:00.0',
            'rp_uuid': _uuid(slot),
            'count': 1,
        }
        for slot in range(16)
    ]
    cells[1].network_metadata.physnets = {'near'}
    cells[-1].network_metadata.physnets |= {'far'}
    return state


def _uuid(number: int) -> str:
    return str(uuid.UUID(int=number))


def _spec(case: Case, level: dict[str, str]) -> Any:
    sizes = [2 + 2 * (n % 4) if case.unequal else 4 for n in range(case.cells)]
    specs = {**level, 'hw:numa_nodes': str(case.cells)}
    for n, end in enumerate(itertools.accumulate(sizes)):
        specs[f'hw:numa_cpus.{n}'] = f'{end - sizes[n]}-{end - 1}'
        specs[f'hw:numa_mem.{n}'] = str(1024 * sizes[n])
    spec = nova_view.request_spec(
        inventory.Flavor(str(case), sum(sizes), 1024 * sum(sizes), specs)
    )
    spec.pci_requests.requests = [
        objects.InstancePCIRequest(
            count=count,
            spec=[{'product_id': alias}],
            alias_name=alias,
            numa_policy=case.policy,
            request_id=_uuid(number),
        )
        for number, (alias, count) in enumerate(
            (('gpu', case.gpus), ('nic', case.nics))
        )
        if count
    ]
    if case.physnets:
        spec.network_metadata = objects.NetworkMetadata(
            physnets={'near', 'far'}, tunneled=False
        )
    return spec


def _fresh(state: Any, case: Case) -> Any:
    """Copy a host, with one allocation candidate for its last devices."""
    mappings = {
        f'{_uuid(number)}-{n}': [_uuid(14 + number - 2 * n)]
        for number, count in enumerate((case.gpus, case.nics))
        for n in range(count * case.allocated)
    }
    host = copy.copy(state)
    host.limits, host.allocation_candidates = {}, [{'mappings': mappings}]
    return host


def _ours(state: Any, case: Case) -> tuple[float, bool]:
    epyc, spec = speed.ours(), _spec(case, workloads.AUTO)
    weighed = [weights.WeighedHost(_fresh(state, case), 0.0)]
    timing.forget_requests(state)
    fitting.request_of(spec)
    start = time.process_time()
    if passed := epyc.filter.host_passes(weighed[0].obj, spec):
        epyc.weighers[0].weigh_objects(weighed, spec)
    return time.process_time() - start, passed


class _TooSlow(BaseException):
    """Stops Nova's filter. Nova or its logging might catch an Exception."""


def _stop(*_: object) -> None:
    raise _TooSlow


def _novas(
    state: Any, case: Case, time_limit: float
) -> tuple[float, bool | None]:
    nova, spec = speed.novas(), _spec(case, workloads.PLAIN)
    host, passed = _fresh(state, case), None
    # A timer on CPU time would make Linux's CPU clock count in whole ticks.
    signal.signal(signal.SIGALRM, _stop)
    start = time.process_time()
    with contextlib.suppress(_TooSlow):
        signal.setitimer(signal.ITIMER_REAL, time_limit)
        passed = nova.filter.host_passes(host, spec)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return time.process_time() - start, passed


def _compare(state: Any, case: Case, time_limit: float) -> Timed:
    ours, passed = min(_ours(state, case) for _ in range(REPEATS))
    novas, nova_passed = _novas(state, case, time_limit)
    # Measure again where a slow moment of the machine could decide the race.
    for _ in range(REPEATS - 1):
        if novas < 3 * ours:
            novas, nova_passed = _novas(state, case, 4 * TIME_LIMIT)
            ours = min(ours, _ours(state, case)[0])
    # These hosts have only whole cores free, so the two must agree.
    assert nova_passed in (None, passed), case
    return Timed(ours, passed, novas, nova_passed)


def _cases(nodes: int, used: float) -> Iterator[Case]:
    for cells in (count for count in (1, 2, 4, 8) if count <= nodes):
        yield Case(cells, 0, used=used)
        yield Case(cells, 0, physnets=True, used=used)
        for policy in POLICIES:
            for gpus, nics in (cells, 0), (8, 0), (4, 4):
                case = Case(cells, gpus, policy, nics, used=used)
                yield case
                if gpus == 4:
                    yield case._replace(allocated=True)
                    yield case._replace(physnets=True, unequal=cells > 1)


def _add(table: report.Table, host: str, what: str, timed: Timed) -> None:
    over = 'over ' * (timed.nova_passed is None)
    table.add(
        host,
        what,
        'fits' if timed.passed else 'refused',
        f'{over}{timed.novas * 1e3:,.1f} ms',
        f'{timed.ours * 1e3:.1f} ms',
        f'{over}{timed.novas / timed.ours:,.1f}',
        table.verdict(
            timed.ours < min(TARGET, timed.novas), f'{what} on {host}'
        ),
    )


def _worst(table: report.Table, name: str) -> None:
    times: dict[Case, Timed] = {}
    for used in (0, 0.4):
        state = _host(name, used)
        for case in set(_cases(len(state.numa_topology.cells), used)):
            times[case] = _compare(state, case, TARGET)
    slowest = max(times, key=lambda case: times[case].ours)
    closest = max(times, key=lambda case: times[case].ours / times[case].novas)
    picks: Sequence[tuple[str, Case]] = (
        (f'Slowest of {len(times)}', slowest),
        ('Closest to Nova', closest),
    )
    for why, case in picks:
        _add(table, name, f'{why}: {case}', times[case])


def run() -> list[report.Table]:
    table = report.Table(
        'devices',
        ('Host', 'Guest', 'Answer', 'Nova', 'nova-epyc', 'Ratio', 'Verdict'),
    )
    with timing.settled_heap():
        for name, case in NAMED:
            timed = _compare(_host(name, case.used), case, TIME_LIMIT)
            _add(table, name, str(case), timed)
        for name in HOSTS:
            _worst(table, name)
    return [table]
