# SPDX-License-Identifier: Apache-2.0
"""Plans how to empty hosts. The moves of one plan all fit together."""

from collections.abc import Callable, Collection, Iterable, Sequence
import heapq

from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step

_ALTERNATIVES = 3


def plan(
    cloud: inventory.CloudSnapshot,
    sources: Collection[str],
    avoided: Collection[str] = (),
    *,
    cold: bool = True,
    excluded: Collection[str] = (),
    progress: Callable[
        [Sequence[PlannedGuest]], Iterable[PlannedGuest]
    ] = iter,
) -> list[Step]:
    """Return a step for each guest on the source hosts.

    :param cold: Whether the cold moves will be made, and so take up room.
    :param excluded: The ids of guests that have just failed to move.
    """
    planner = _Planner(PlannedCloud.of(cloud.hosts, {*sources, *avoided}))
    # A guest in mid-move is listed twice.
    guests = {
        each.record.id: each
        for name in sources
        for each in planner.cloud.hosts[name].guests
    }
    steps = []
    for guest in progress(sorted(guests.values(), key=_order)):
        if guest.record.id in excluded:
            step = Step(guest, Method.NONE, reason='its move has failed')
        else:
            step = planner.step(guest)
        if step.destination and (cold or step.method is Method.LIVE):
            planner.cloud = planner.cloud.after([step])
        steps.append(step)
    return steps


def _order(guest: PlannedGuest) -> tuple[bool, int, int, str]:
    """Return a sort key that moves large guests while whole CCDs are left.

    Guests whose CPUs Nova chooses go last, because the plan cannot know which
    CCDs they leave whole.
    """
    record = guest.record
    stays = all(map(guest.obstacle, (Method.LIVE, Method.COLD)))
    return (
        stays or not record.request().spec.pins_l3,
        -record.assignment.owned.bit_count(),
        -record.flavor.memory_mib,
        record.id,
    )


class _Planner:
    def __init__(self, cloud: PlannedCloud) -> None:
        self.cloud = cloud
        self._scores: dict[
            admission.NewGuest, dict[PlannedHost, scoring.Score]
        ] = {}

    def step(self, guest: PlannedGuest) -> Step:
        not_live = guest.obstacle(Method.LIVE)
        if guest.record.move:
            return Step(guest, Method.WAIT, reason=not_live or '')
        if not not_live and (step := self._best(guest, Method.LIVE)):
            return step
        if not_cold := guest.obstacle(Method.COLD):
            why = not_cold if not_live else self._nearest(guest, Method.LIVE)
            return Step(guest, Method.NONE, reason=why)
        if step := self._best(guest, Method.COLD):
            return step._replace(reason=not_live or self._why_cold(step))
        why = self._nearest(guest, Method.COLD)
        return Step(guest, Method.NONE, reason=why)

    def _best(self, guest: PlannedGuest, method: Method) -> Step | None:
        new_guest = guest.as_new_guest(method)
        scores = self._scores.setdefault(new_guest, {})
        ranked = []
        for position, host in enumerate(self.cloud.targets(guest)):
            step = self.cloud.step(guest, method, host)
            if isinstance(step, Step) and (claim := step.claim):
                if host not in scores:
                    got = claim.assignment
                    scores[host] = host.ledger.score(new_guest.request, got)
                harm = bool(step.loss), not claim.pins_known
                ranked.append((harm, scores[host], position, step))
        best = [
            each[-1] for each in heapq.nsmallest(1 + _ALTERNATIVES, ranked)
        ]
        if not best:
            return None
        others = tuple(str(step.destination) for step in best[1:])
        return best[0]._replace(alternatives=others)

    def _why_cold(self, step: Step) -> str:
        """Return why a cold move's destination refuses the guest live."""
        host = self.cloud.hosts[str(step.destination)]
        return self._refusal(step.planned_guest, Method.LIVE, host)

    def _nearest(self, guest: PlannedGuest, method: Method) -> str:
        hosts = self.cloud.targets(guest)
        if not hosts:
            return 'no other host is in its cell and availability zone'
        cold_ask = guest.as_new_guest(Method.COLD)

        def distance(host: PlannedHost) -> float:
            answer = host.expected_claim(cold_ask)
            return answer.shortfall if isinstance(answer, Refusal) else 0

        return self._refusal(guest, method, min(hosts, key=distance))

    def _refusal(
        self, guest: PlannedGuest, method: Method, host: PlannedHost
    ) -> str:
        said = f'on {host.name}, {self.cloud.step(guest, method, host)}'
        new_guest, layout = (
            guest.as_new_guest(method),
            host.ledger.host_map.host,
        )
        answer, running = (
            host.expected_claim(new_guest),
            new_guest.request.running,
        )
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
