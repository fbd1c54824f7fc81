# SPDX-License-Identifier: Apache-2.0
"""In nova-compute: gives floating guests homes, and keeps them in bounds.

``core.homes.policy`` decides. This measures, and tells libvirt. While no
guest wants a home, a pass asks nothing of libvirt or of Nova.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
import contextlib
import threading
import time
from typing import Any

from nova import objects
import nova.context
from nova.virt.libvirt import driver
from oslo_log import log as logging

from nova_epyc.core.homes import activity
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes import policy
from nova_epyc.core.homes import thread_pins
from nova_epyc.core.homes.bounds import CpuRoles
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


class Balancer:
    clock = staticmethod(time.monotonic)
    interval: float = policy.INTERVAL

    def __init__(
        self,
        libvirt: Any,
        layout: model.Host,
        shared: Mask,
        dedicated: Mask,
        whom: str,
    ) -> None:
        """:param libvirt: Nova's ``Host``.

        :param whom: ``[epyc] l3_affinity``.
        """
        self._libvirt, self._whom = libvirt, whom
        shared = shared or layout.cpus & ~dedicated
        nodes = {node.id: node.cpus for node in layout.nodes}
        self._sets = CpuRoles(shared, dedicated, nodes)
        self._domains = crowding.shared_domains(layout, shared)
        self._guests: dict[str, FloatingGuest] = {}
        # Never held over a call of libvirt or of the database.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        self._has_statistics = True

    @property
    def cpus_to_withhold(self) -> Mask:
        """Dedicated CPUs from which floating threads could not be moved."""
        with self._lock:
            return cpuset.union(r.withheld for r in self._guests.values())

    def stop(self) -> None:
        self._stopped.set()

    # Guests that come

    def take_over(self, guests: Iterable[tuple[Any, Any]]) -> None:
        """Tend instances, with their NUMA topologies, that have domains."""
        domains = self._list(only_running=False)
        for instance, topology in guests:
            if domain := domains.get(instance.uuid):
                with _guarded(instance.uuid):
                    self._forget(instance.uuid)
                    self._take_over(self._guest(instance, topology), domain)

    def _take_over(self, guest: FloatingGuest, domain: Any) -> None:
        guest.needs_check = True
        try:
            self._correct(guest, domain)
        finally:
            if guest.withheld:
                LOG.warning(
                    'This guest floats on the dedicated CPUs %s. No guest '
                    'with hw:l3_pinning gets them until it has left them.',
                    cpuset.to_text(guest.withheld),
                    instance_uuid=guest.uuid,
                )
            if guest.groups or guest.needs_check:
                with self._lock:
                    self._remember(guest)

    @contextlib.contextmanager
    def starting(self, instance: Any, xml: str) -> Iterator[str]:
        """The XML to start a guest with, in place of Nova's."""
        guest = None
        with base.failing_open('give the guest a home'):
            earlier = self._forget(instance.uuid)
            guest = self._guest(instance, instance.numa_topology)
            guest.starting = True
            # A resume starts from the saved XML, whatever this one says.
            if earlier and earlier.needs_check:
                guest.needs_check, guest.withheld = True, earlier.withheld
            with self._lock:
                if guest.groups:
                    guest.groups = policy.place(
                        self._domains, self._groups(), guest.groups
                    )
                if guest.groups or guest.needs_check:
                    self._remember(guest)
            if chosen := [each.home for each in guest.groups]:
                xml = repinning.with_homes(xml, guest.bounds, chosen)
            else:
                xml = repinning.corrected(xml, guest.bounds)
        try:
            yield xml
        finally:
            if guest:
                guest.starting = False

    def _guest(self, instance: Any, topology: Any) -> FloatingGuest:
        asked = convert.spec_of(instance.flavor).affinity
        wanted = self._whom == 'all' if asked is None else asked
        return FloatingGuest(
            instance.uuid,
            bounds_of(instance, topology, self._sets),
            has_home=wanted and self._whom != 'off' and bool(self._domains),
        )

    def _remember(self, guest: FloatingGuest) -> None:
        self._guests[guest.uuid] = guest
        if not self._thread:
            self._thread = threading.Thread(
                target=self._run, name='nova-epyc balancer', daemon=True
            )
            self._thread.start()

    def _forget(self, uuid: str) -> FloatingGuest | None:
        with self._lock:
            guest = self._guests.pop(uuid, None)
        if guest:
            # Pins for the old domain must not reach the one that replaces it.
            with guest.lock:
                pass
        return guest

    def _groups(self) -> list[policy.VcpuGroup]:
        return [
            group
            for guest in self._guests.values()
            if guest.running
            for group in guest.groups
        ]

    def _correct(self, guest: FloatingGuest, domain: Any) -> None:
        bounds, keep_home = guest.bounds, bool(guest.groups)
        guest.running = bool(domain.isActive())
        found = guest.withheld = repinning.dedicated_cpus_in_use(
            domain, bounds
        )
        if guest.running:
            repinning.correct_running(domain, bounds, keep_home=keep_home)
        connection = self._libvirt.get_connection()
        repinning.correct_stored(
            connection, domain, bounds, keep_home=keep_home
        )
        guest.withheld = found and repinning.dedicated_cpus_in_use(
            domain, bounds
        )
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
        """Make one pass."""
        with self._lock:
            settled = [r for r in self._guests.values() if not r.starting]
        if not settled:
            return
        domains = self._present(settled)
        settled = [each for each in settled if each.uuid in domains]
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
                if self._guests.get(guest.uuid) is not guest:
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
        """The domains by uuid. Guests that need no more care are forgotten."""
        domains = self._list(only_running=True)
        for guest in settled:
            guest.running = guest.uuid in domains
        if not all(each.running for each in settled):
            domains = self._list(only_running=False)
        with self._lock:
            for each in settled:
                if self._guests.get(each.uuid) is each and not (
                    each.uuid in domains and (each.groups or each.needs_check)
                ):
                    del self._guests[each.uuid]
        return domains

    def _observe(
        self, settled: Iterable[FloatingGuest], domains: Mapping[str, Any]
    ) -> dict[FloatingGuest, safexml.Element]:
        """Measure those that run with a home, and return their live XML."""
        homed = [each for each in settled if each.running and each.groups]
        statistics = self._statistics() if homed else {}
        now, live = self.clock(), {}
        for guest in homed:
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
    ) -> dict[FloatingGuest, list[policy.VcpuGroup]]:
        with self._lock:
            running = [r for r in self._guests.values() if r.running]
            groups = self._groups()
        moved = iter(policy.rebalance(self._domains, groups, self.clock()))
        planned = {r: [next(moved) for _ in r.groups] for r in running}
        # A guest that is adopted in mid-life is measured first.
        return {r: f for r, f in planned.items() if r in seen and r.measured}


def _without_task(due: list[FloatingGuest]) -> list[FloatingGuest]:
    """Nova is asked only about the guests that are about to change."""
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
    """One guest's trouble does not hold up the others."""
    libvirt = driver.libvirt
    with base.failing_open(f'tend the floating threads of instance {uuid}'):
        try:
            yield
        except libvirt.libvirtError as error:
            # It has stopped or left since it was listed.
            if error.get_error_code() not in (
                libvirt.VIR_ERR_NO_DOMAIN,
                libvirt.VIR_ERR_OPERATION_INVALID,
            ):
                raise
