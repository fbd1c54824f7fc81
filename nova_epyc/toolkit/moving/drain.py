# SPDX-License-Identifier: Apache-2.0
"""Plans how to empty hosts. The moves of one plan all fit together."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
import dataclasses
import heapq
from typing import Any

from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.needs import MEMORY
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import failures
from nova_epyc.toolkit.moving import rounds
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step

_ALTERNATIVES = 3
_METHODS = Method.LIVE, Method.COLD
#: How many times the search for a tighter plan may look at a host.
_SEARCH_BUDGET = 5_000


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a plan may do."""

    #: The hosts that are to receive nothing.
    avoided: Collection[str] = ()
    #: The ids of the guests that must stay.
    excluded: Collection[str] = ()
    #: Whether moves that restart a guest will be made, and so take up room.
    restarts: bool = True
    #: Whether a guest that asked for no availability zone may leave its own.
    other_zones: bool = False
    #: Whether Nova's scheduler gets the guests that the plan cannot place.
    last_resort: bool = False
    parallel: int = 1
    failed: failures.FailureLog = dataclasses.field(
        default_factory=failures.FailureLog
    )


def plan(
    cloud: inventory.CloudSnapshot,
    sources: Collection[str],
    rules: Rules,
    progress: Callable[
        [Sequence[PlannedGuest]], Iterable[PlannedGuest]
    ] = iter,
) -> list[Step]:
    """Return a step for each guest on the source hosts."""
    planner = _Planner(cloud, sources, rules)
    # A guest in mid-move is listed twice.
    by_id = {
        each.record.id: each
        for name in sources
        for each in planner.start.hosts[name].guests
    }
    guests = sorted(by_id.values(), key=_order)
    steps = planner.steps(planner.start, progress(guests))
    if tighter := planner.tighter(steps):
        placed = {step.planned_guest for step in tighter}
        others = (each for each in guests if each not in placed)
        steps = tighter + planner.steps(planner.start.after(tighter), others)
    if rules.last_resort and not any(
        planner.is_made(step) and not step.guest.task for step in steps
    ):
        return [planner.last_resort(step) for step in steps]
    return steps


def _order(guest: PlannedGuest) -> tuple[Any, ...]:
    """Return a sort key that moves large guests while whole CCDs are left.

    Guests whose CPUs Nova chooses go after them, because the plan cannot know
    which CCDs they leave whole. Busy guests go last.
    """
    record = guest.record
    stays = all(map(guest.obstacle, _METHODS))
    return (
        bool(record.task),
        stays or not record.request().spec.pins_l3,
        # Others must not fill the host that a group's first member went to.
        not guest.wants_company,
        record.group.id if record.group and guest.wants_company else '',
        -record.assignment.owned.bit_count(),
        -record.flavor.memory_mib,
        record.id,
    )


class _Planner:
    def __init__(
        self,
        cloud: inventory.CloudSnapshot,
        sources: Collection[str],
        rules: Rules,
    ) -> None:
        self.start = PlannedCloud.of(cloud.hosts, {*sources, *rules.avoided})
        self._rules, self._failed = rules, rules.failed
        self._filters = cloud.filters
        # The first version did not record the zone that a guest asked for.
        self._other_zones = rules.other_zones and cloud.version > 1
        self._rounds = rounds.Rounds(rules.parallel)
        self._scores: dict[
            admission.NewGuest, dict[PlannedHost, scoring.Score]
        ] = {}

    def is_made(self, step: Step) -> bool:
        """Return whether a step is a move to a host that the rules allow."""
        return bool(step.destination) and (
            self._rules.restarts or not step.restarts
        )

    def steps(
        self, cloud: PlannedCloud, guests: Iterable[PlannedGuest]
    ) -> list[Step]:
        """Give each guest in turn its best destination."""
        steps = []
        for guest in guests:
            steps.append(step := self._step(cloud, guest))
            if self.is_made(step):
                cloud = cloud.after([step])
                self._rounds.add(step.hosts)
        return steps

    def _step(self, cloud: PlannedCloud, guest: PlannedGuest) -> Step:
        record = guest.record
        if record.id in self._rules.excluded:
            return Step(guest, Method.NONE, reason='it is excluded')
        not_live, not_cold = map(guest.obstacle, _METHODS)
        if record.move or (record.task and not_live and not_cold):
            return Step(guest, Method.WAIT, reason=not_live or '')
        failure = self._failed.last_reason(record)
        for method in self._methods(guest):
            if step := self._best(cloud, guest, method):
                return step
            if self._has_met_failures(guest, method) and (
                step := self._by_scheduler(guest, method)
            ):
                why = f'its move failed: {failure}' if failure else ''
                return step._replace(
                    reason=why or self._nearest(cloud, guest, method)
                )
        if failure:
            why = f'its move failed: {failure}'
        elif not_live and not_cold:
            why = not_cold
        else:
            method = Method.LIVE if not_cold else Method.COLD
            why = self._nearest(cloud, guest, method)
        return Step(guest, Method.NONE, reason=why)

    def _methods(self, guest: PlannedGuest) -> list[Method]:
        """Return the ways in which a guest may still move, best first."""
        if guest.record.id in self._rules.excluded:
            return []
        return [
            method
            for method in _METHODS
            if not guest.obstacle(method)
            and not self._failed.is_hopeless(guest.record, method)
        ]

    def _has_met_failures(self, guest: PlannedGuest, method: Method) -> bool:
        """Return whether failed moves have cost a guest any destination."""
        return bool(self._failed) and (
            bool(self._failed.count(guest.record, method))
            or any(
                self._failed.refuses_all(host.name, method)
                for host in self._reach(self.start, guest)
            )
        )

    def _reach(
        self, cloud: PlannedCloud, guest: PlannedGuest
    ) -> list[PlannedHost]:
        """Return the hosts that the rules let a guest go to."""
        if guest.record.zone or not self._other_zones:
            return cloud.targets(guest)
        return [
            host
            for host in cloud.hosts.values()
            if host.compute.cell == guest.compute.cell
            and host.name not in cloud.avoided
        ]

    def _moves(
        self, cloud: PlannedCloud, guest: PlannedGuest, method: Method
    ) -> Iterator[Step]:
        """Yield a guest's moves that fit, and are still worth a try."""
        record, failed = guest.record, self._failed
        has_scheduler = bool(self._by_scheduler(guest, method))
        if has_scheduler and failed.count(record, method) >= failures.TRIES:
            return
        tried = failed.hosts_tried(record, method)
        for host in self._reach(cloud, guest):
            if host.name in tried:
                continue
            # The guests that a host refused may have been at fault themselves.
            if failed.refuses_all(host.name, method) and (
                has_scheduler
                or any(
                    (other.project, other.flavor)
                    == (record.project, record.flavor)
                    for other in failed.turned_away(host.name, method)
                )
            ):
                continue
            if isinstance(step := cloud.step(guest, method, host), Step):
                yield step

    def _best(
        self, cloud: PlannedCloud, guest: PlannedGuest, method: Method
    ) -> Step | None:
        moves = self._moves(cloud, guest, method)
        best = heapq.nsmallest(1 + _ALTERNATIVES, moves, self._rank)
        return self._explained(cloud, best[0], best) if best else None

    def _harm(self, step: Step) -> tuple[int, ...]:
        """Return a sort key for what a move costs its guest, and its risk."""
        assert step.destination and step.claim
        return (
            step.changes_zone,
            step.soft_cost,
            bool(step.loss),
            step.extra_cpus,
            len(self._failed.turned_away(step.destination, step.method)),
            not step.claim.pins_known,
        )

    def _rank(self, step: Step) -> tuple[Any, ...]:
        """Return a sort key for one guest's moves. Lower wins."""
        assert step.target and step.claim
        host, guest = step.target, step.planned_guest
        new_guest = guest.as_new_guest(step.method)
        scores = self._scores.setdefault(new_guest, {})
        if host not in scores:
            got = step.claim.assignment
            scores[host] = host.ledger.score(new_guest.request, got)
        # The emptiest host is the likeliest to hold the rest of the group.
        room = _room(step) if guest.wants_company else ()
        return (
            self._harm(step),
            [-each for each in room],
            self._rounds.earliest(*step.hosts),
            scores[host],
        )

    def _explained(
        self, cloud: PlannedCloud, step: Step, ranked: Sequence[Step]
    ) -> Step:
        """Return a step with its alternatives, and why it is a cold one."""
        others = [str(each.destination) for each in ranked if each is not step]
        step = step._replace(alternatives=tuple(others[:_ALTERNATIVES]))
        if step.method is Method.LIVE:
            return step
        assert step.target
        guest = step.planned_guest
        why = guest.obstacle(Method.LIVE)
        if not why and self._failed.count(guest.record, Method.LIVE):
            why = f'its move failed: {self._failed.last_reason(guest.record)}'
        return step._replace(
            reason=why or _refusal(cloud, guest, Method.LIVE, step.target)
        )

    def tighter(self, steps: Sequence[Step]) -> list[Step] | None:
        """Look for a plan in which no guest takes room that another needs.

        This is a depth-first search, in which the guests with the fewest
        destinations go first, each to the fullest host.

        :returns: A move for each guest that could move if it were the only
            one, or None if ``steps`` has that already or none was found.
        """
        if all(s.destination and not s.restarts for s in steps):
            return None
        choices = {
            step.planned_guest: found
            for step in steps
            if (found := self._choices_alone(step.planned_guest))
        }
        if all(
            step.destination and step.method is found[0]
            for step in steps
            if (found := choices.get(step.planned_guest))
        ):
            return None
        guests = sorted(
            choices, key=lambda g: (bool(g.record.task), choices[g][1])
        )

        def options(cloud: PlannedCloud, depth: int) -> Iterator[Step]:
            guest = guests[depth]
            ranked = sorted(
                self._moves(cloud, guest, choices[guest][0]),
                key=lambda step: (self._harm(step), _room(step)),
            )
            return (self._explained(cloud, each, ranked) for each in ranked)

        path: list[Step] = []
        stack = [(self.start, options(self.start, 0))]
        budget = len(guests) + _SEARCH_BUDGET // len(self.start.hosts)
        while stack and budget:
            cloud, untried = stack[-1]
            del path[len(stack) - 1 :]
            if (step := next(untried, None)) is None:
                stack.pop()
                continue
            path.append(step)
            if len(path) == len(guests):
                return path
            budget -= 1
            later = cloud.after([step])
            stack.append((later, options(later, len(path))))
        return None

    def _choices_alone(self, guest: PlannedGuest) -> tuple[Method, int] | None:
        """Return a guest's best method, and how many hosts have room now."""
        for method in self._methods(guest):
            moves = self._moves(self.start, guest, method)
            if count := sum(map(self.is_made, moves)):
                return method, count
            if self._has_met_failures(guest, method):
                break
        return None

    def last_resort(self, step: Step) -> Step:
        """Return a step for the scheduler, in place of one that is no move."""
        guest = step.planned_guest
        if step.by_scheduler or self.is_made(step):
            return step
        for method in self._methods(guest):
            if found := self._by_scheduler(guest, method):
                return found._replace(reason=step.reason)
        risk = self._methods(guest) and self._scheduler_risk(guest)
        if risk:
            why = f'{step.reason}; the scheduler was not asked, as {risk}'
            return step._replace(reason=why)
        return step

    def _by_scheduler(
        self, guest: PlannedGuest, method: Method
    ) -> Step | None:
        """Return a move with no host named, if that is safe and untried."""
        step = Step(guest, method)
        if (
            not self._rules.last_resort
            or (step.restarts and not self._rules.restarts)
            or self._failed.asked_scheduler(guest.record, method)
            or all(
                host.compute.unavailable
                for host in self._reach(self.start, guest)
            )
            or self._scheduler_risk(guest)
        ):
            return None
        closed = tuple(host.name for host in self._out_of_bounds(guest))
        return step._replace(closed_hosts=closed)

    def _out_of_bounds(self, guest: PlannedGuest) -> list[PlannedHost]:
        """Return the hosts that Nova lets a guest go to, and the rules not."""
        allowed = set(self._reach(self.start, guest))
        return [
            host
            for host in self.start.hosts.values()
            if host not in allowed
            and host.name != guest.compute.name
            and host.compute.cell == guest.compute.cell
            and guest.record.zone in (None, host.compute.zone)
        ]

    def _scheduler_risk(self, guest: PlannedGuest) -> str | None:
        """Return what could go wrong if the scheduler chose, or None."""
        if (
            guest.record.flavor.spec.needs_driver
            and 'EpycTopologyFilter' not in self._filters
        ):
            return 'nova.conf does not enable EpycTopologyFilter'
        for host in self._out_of_bounds(guest):
            if not host.compute.unavailable:
                return f'it could choose {host.name}, which is not disabled'
        return None

    def _nearest(
        self, cloud: PlannedCloud, guest: PlannedGuest, method: Method
    ) -> str:
        """Return the refusal of the host that is closest to taking a guest."""
        cold_request = guest.as_new_guest(Method.COLD)

        def distance(host: PlannedHost) -> float:
            answer = host.expected_claim(cold_request)
            return answer.shortfall if isinstance(answer, Refusal) else 0

        why = 'no other host is in its cell and availability zone'
        if hosts := self._reach(cloud, guest):
            why = _refusal(cloud, guest, method, min(hosts, key=distance))
        if any(
            host.name not in cloud.avoided
            and isinstance(cloud.step(guest, method, host), Step)
            for host in self._out_of_bounds(guest)
        ):
            why += '; --allow-other-zones would find it a host'
        return why


def _room(step: Step) -> tuple[int, int]:
    """Return what a step's destination has free, of what its guest uses."""
    assert step.target
    ledger = step.target.ledger
    cpus = ledger.free.bit_count() if step.guest.assignment.pinned else 0
    return cpus, ledger.provider_tree.free(MEMORY)


def _refusal(
    cloud: PlannedCloud, guest: PlannedGuest, method: Method, host: PlannedHost
) -> str:
    """Return why a host does not get a guest."""
    refusal = cloud.step(guest, method, host)
    if isinstance(refusal, Step):
        return f'the last moves to {host.name} have all failed'
    said = f'on {host.name}, {refusal}'
    new_guest, layout = guest.as_new_guest(method), host.ledger.host_map.host
    answer, running = host.expected_claim(new_guest), new_guest.request.running
    if (
        isinstance(answer, Refusal)
        and answer.code is Code.RUNNING_SHAPE
        and running
        and layout
    ):
        cpus = max(domain.cpus.bit_count() for domain in layout.l3_domains)
        cores = cpus // layout.threads_per_core
        if cores < running.cores_per_die:
            said += (
                f'; a guest that starts under [epyc] max_die_cores = '
                f'{cores} can move there live'
            )
    return said
