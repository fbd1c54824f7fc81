# SPDX-License-Identifier: Apache-2.0
"""In nova-compute: gives floating guests homes, and keeps them in bounds.

``core.homes.policy`` decides. This measures, and tells libvirt. While no
guest wants a home, a pass asks nothing of libvirt or of Nova.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
import contextlib
import itertools
import threading
import time
from typing import Any, NamedTuple

from nova import exception
from nova import objects
import nova.context
from nova.virt.libvirt import driver
from oslo_log import log as logging

from nova_epyc.core.homes import activity
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes import policy
from nova_epyc.core.homes import thread_pins
from nova_epyc.core.homes.bounds import CpuRoles
from nova_epyc.core.homes.groups import VcpuGroup
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.virt.homes import repinning
from nova_epyc.virt.homes.guests import FloatingGuest
from nova_epyc.virt.homes.guests import bounds_of

LOG = logging.getLogger(__name__)

#: Reads instances from Nova, each with the NUMA topology of its domain here.
Reader = Callable[[], Iterable[tuple[Any, Any]]]


class _TakeOver(NamedTuple):
    read: Reader
    #: A guest with this serial number or a later one needs no take-over.
    serial: int


class Balancer:
    clock = staticmethod(time.monotonic)
    interval: float = policy.INTERVAL

    def __init__(
        self,
        libvirt: Any,
        layout: model.Host,
        shared: Mask,
        dedicated: Mask,
        mode: str,
    ) -> None:
        """Make a balancer that knows no guests yet.

        :param libvirt: Nova's ``Host``.
        :param mode: ``[epyc] l3_affinity``.
        """
        self._libvirt, self._mode = libvirt, mode
        shared = shared or layout.cpus & ~dedicated
        nodes = {node.id: node.cpus for node in layout.nodes}
        self._sets = CpuRoles(shared, dedicated, nodes)
        self._domains = crowding.shared_domains(layout, shared)
        self._guests: dict[str, FloatingGuest] = {}
        self._failed: list[_TakeOver] = []
        self._serials = itertools.count()
        # Never held over a call of libvirt or of the database.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        self._has_statistics = True

    @property
    def cpus_to_withhold(self) -> Mask:
        """The dedicated CPUs on which floating threads run, or might run."""
        with self._lock:
            if self._failed:
                return self._sets.dedicated
            return cpuset.union(g.withheld for g in self._guests.values())

    def stop(self) -> None:
        self._stopped.set()

    # Guests that come

    def take_over(self, read: Reader) -> None:
        """Correct the pins of existing domains, and manage them from now on.

        This raises nothing. Whatever fails is tried again at every pass.
        """
        job = _TakeOver(read, next(self._serials))
        added, complete = self._add_guests(job)
        if not complete:
            LOG.warning(
                'It is not known where floating guests run. This host takes '
                'no guest with hw:l3_pinning until a retry succeeds.'
            )
            with self._lock:
                self._failed.append(job)
                self._start_thread()
        for guest, domain in added:
            with _guarded(guest.uuid), guest.lock:
                if self._is_current(guest):
                    self._correct(guest, domain)
            if guest.withheld:
                LOG.warning(
                    'This guest may float on the dedicated CPUs %s. No guest '
                    'with hw:l3_pinning gets them until it has left them.',
                    cpuset.to_text(guest.withheld),
                    instance_uuid=guest.uuid,
                )
            self._keep_or_drop(guest)

    def _add_guests(
        self, job: _TakeOver
    ) -> tuple[list[tuple[FloatingGuest, Any]], bool]:
        """Return the guests added with their domains, and whether all were."""
        records = None
        with base.failing_open('list the floating guests'):
            domains = self._list(only_running=False)
            try:
                records = [r for r in job.read() if r[0].uuid in domains]
            except exception.InstanceNotFound:
                records = []
        if records is None:
            return [], False
        added, left = [], len(records)
        for instance, topology in records:
            with base.failing_open(f'read instance {instance.uuid}'):
                guest = self._new_guest(instance, topology, job.serial)
                guest.needs_check = True
                if self._add(guest):
                    added.append((guest, domains[guest.uuid]))
                left -= 1
        return added, not left

    @contextlib.contextmanager
    def starting(self, instance: Any, xml: str) -> Iterator[str]:
        """Yield the XML to start a guest with, in place of Nova's."""
        with self._lock:
            known = self._guests.get(instance.uuid)
        if known:
            # Pins for the old domain must not reach the one that replaces it.
            with known.lock:
                known.starting = True
        prepared = None
        with base.failing_open('give the guest a home'):
            guest = self._new_guest(
                instance, instance.numa_topology, next(self._serials)
            )
            guest.starting = True
            self._add(guest)
            known = guest
            xml = self._starting_xml(guest, xml)
            prepared = guest
        try:
            yield xml
        finally:
            if prepared:
                prepared.starting = False
                self._keep_or_drop(prepared)
            else:
                self.take_over(lambda: [(instance, instance.numa_topology)])
                with self._lock:
                    if known and self._is_current(known):
                        del self._guests[known.uuid]

    def _starting_xml(self, guest: FloatingGuest, xml: str) -> str:
        if not guest.groups:
            return repinning.corrected(xml, guest.bounds)
        with self._lock:
            others = [g for g in self._groups() if g.guest != guest.uuid]
            guest.groups = policy.place(self._domains, others, guest.groups)
        homes = [each.home for each in guest.groups]
        return repinning.with_homes(xml, guest.bounds, homes)

    def _new_guest(
        self, instance: Any, topology: Any, serial: int
    ) -> FloatingGuest:
        asked = convert.spec_of(instance.flavor).affinity
        wanted = self._mode == 'all' if asked is None else asked
        return FloatingGuest(
            instance.uuid,
            bounds_of(instance, topology, self._sets),
            serial,
            has_home=wanted and self._mode != 'off' and bool(self._domains),
        )

    def _add(self, guest: FloatingGuest) -> bool:
        """Put a guest in place of its older entry. False if that is newer."""
        with self._lock:
            older = self._guests.get(guest.uuid)
            if older and older.serial >= guest.serial:
                return False
            # A resume starts from the saved XML, whatever Nova's XML says. So
            # a doubt outlasts a start, until a pass has seen the domain.
            if self._failed:
                guest.needs_check, guest.withheld = True, self._sets.dedicated
            elif older and older.needs_check:
                guest.needs_check, guest.withheld = True, older.withheld
            self._guests[guest.uuid] = guest
        if older:
            # Wait for a change of pins that has already begun.
            with older.lock:
                pass
        return True

    def _is_current(self, guest: FloatingGuest) -> bool:
        return self._guests.get(guest.uuid) is guest

    def _keep_or_drop(
        self, guest: FloatingGuest, *, exists: bool = True
    ) -> None:
        """Forget a guest, unless later passes have work to do for it."""
        with self._lock:
            if not self._is_current(guest) or guest.starting:
                return
            # Its serial number keeps a retry from bringing back old records.
            if self._failed or (
                exists and (guest.groups or guest.needs_check)
            ):
                self._start_thread()
            else:
                del self._guests[guest.uuid]

    def _start_thread(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(
                target=self._run, name='nova-epyc balancer', daemon=True
            )
            self._thread.start()

    def _groups(self) -> list[VcpuGroup]:
        return [
            group
            for guest in self._guests.values()
            if guest.running
            for group in guest.groups
        ]

    def _inspect(self, guest: FloatingGuest, domain: Any) -> None:
        """Set the CPUs to withhold for a guest: all, if libvirt fails."""
        try:
            guest.running = bool(domain.isActive())
            guest.withheld = repinning.dedicated_cpus_in_use(
                domain, guest.bounds
            )
        except Exception:
            guest.withheld = self._sets.dedicated
            raise

    def _correct(self, guest: FloatingGuest, domain: Any) -> None:
        """Bring a guest's pins within its bounds."""
        bounds, keep_home = guest.bounds, bool(guest.groups)
        self._inspect(guest, domain)
        found = guest.withheld
        if guest.running:
            repinning.correct_running(domain, bounds, keep_home=keep_home)
        repinning.correct_stored(
            self._libvirt.get_connection(), domain, bounds, keep_home=keep_home
        )
        if found:
            self._inspect(guest, domain)
        guest.needs_check = bool(guest.withheld)
        if found and not guest.withheld:
            LOG.info(
                'Moved floating threads off the dedicated CPUs %s.',
                cpuset.to_text(found),
                instance_uuid=guest.uuid,
            )

    # Passes

    def _run(self) -> None:
        while not self._stopped.wait(self.interval):
            with base.failing_open('balance the homes of guests'):
                self.balance()

    def balance(self) -> None:
        """Make one pass: retry what failed, measure, and change homes."""
        for job in list(self._failed):
            _, complete = self._add_guests(job)
            if complete:
                with self._lock:
                    self._failed.remove(job)
        with self._lock:
            settled = [g for g in self._guests.values() if not g.starting]
        if not settled:
            return
        domains = self._present(settled)
        settled = [each for each in settled if each.uuid in domains]
        # This changes no pins, so it need not wait for a guest's task to end.
        for guest in settled:
            if guest.needs_check:
                with _guarded(guest.uuid), guest.lock:
                    if not guest.starting:
                        self._inspect(guest, domains[guest.uuid])
        live = self._observe(settled, domains)
        planned = self._plan(live)
        pins = {}
        for guest, groups in planned.items():
            present = thread_pins.read(live[guest])
            wanted = guest.bounds.at_home(
                present, [each.home for each in groups]
            )
            if wanted == present:
                guest.groups = groups
            else:
                pins[guest] = wanted
        due = [each for each in settled if each.needs_check or each in pins]
        for guest in _without_task(due):
            with _guarded(guest.uuid), guest.lock:
                if guest.starting or not self._is_current(guest):
                    continue
                domain = domains[guest.uuid]
                if guest in pins:
                    repinning.pin(domain, live[guest], pins[guest])
                    guest.move(planned[guest])
                if guest.needs_check:
                    self._correct(guest, domain)

    def _list(self, *, only_running: bool) -> dict[str, Any]:
        listed = self._libvirt.list_instance_domains(only_running=only_running)
        return {domain.UUIDString(): domain for domain in listed}

    def _present(self, settled: Collection[FloatingGuest]) -> dict[str, Any]:
        """Return the domains by uuid, and forget guests that need no pass."""
        domains = self._list(only_running=True)
        for guest in settled:
            guest.running = guest.uuid in domains
        if not all(each.running for each in settled):
            domains = self._list(only_running=False)
        for guest in settled:
            self._keep_or_drop(guest, exists=guest.uuid in domains)
        return domains

    def _observe(
        self, settled: Iterable[FloatingGuest], domains: Mapping[str, Any]
    ) -> dict[FloatingGuest, safexml.Element]:
        """Measure running guests that have homes. Return their live XML."""
        with_home = [each for each in settled if each.running and each.groups]
        statistics = self._statistics() if with_home else {}
        now, live = self.clock(), {}
        for guest in with_home:
            with _guarded(guest.uuid):
                root = repinning.parse(domains[guest.uuid].XMLDesc(0))
                guest.observe(
                    thread_pins.read(root),
                    statistics.get(guest.uuid, {}),
                    now,
                )
                live[guest] = root
        return live

    def _statistics(self) -> dict[str, Mapping[str, Any]]:
        try:
            records = self._libvirt.get_connection().getAllDomainStats(
                activity.STATISTICS, activity.FLAGS
            )
        except driver.libvirt.libvirtError as error:
            if self._has_statistics:
                LOG.warning(
                    'libvirt gives no statistics, so homes will be wide and '
                    'will not follow the load: %s',
                    error,
                )
            self._has_statistics = False
            return {}
        self._has_statistics = True
        return {domain.UUIDString(): values for domain, values in records}

    def _plan(
        self, seen: Collection[FloatingGuest]
    ) -> dict[FloatingGuest, list[VcpuGroup]]:
        with self._lock:
            running = [r for r in self._guests.values() if r.running]
            groups = self._groups()
        moved = iter(policy.rebalance(self._domains, groups, self.clock()))
        planned = {r: [next(moved) for _ in r.groups] for r in running}
        # A guest that is adopted in mid-life is measured first.
        return {r: f for r, f in planned.items() if r in seen and r.measured}


def _without_task(due: list[FloatingGuest]) -> list[FloatingGuest]:
    """Return the guests that have no task state in Nova."""
    if not due:
        return []
    instances = objects.InstanceList.get_by_filters(
        nova.context.get_admin_context(),
        {'uuid': [each.uuid for each in due], 'deleted': False},
        expected_attrs=[],
    )
    idle = {each.uuid for each in instances if each.task_state is None}
    return [each for each in due if each.uuid in idle]


@contextlib.contextmanager
def _guarded(uuid: str) -> Iterator[None]:
    """Log and drop an error about one guest, so that the others go on."""
    libvirt = driver.libvirt
    with base.failing_open(f'manage the floating threads of instance {uuid}'):
        try:
            yield
        except libvirt.libvirtError as error:
            # The guest may have stopped or left since it was listed.
            if error.get_error_code() not in (
                libvirt.VIR_ERR_NO_DOMAIN,
                libvirt.VIR_ERR_OPERATION_INVALID,
            ):
                raise
