# SPDX-License-Identifier: Apache-2.0
"""Tries a flavor, or a variant of it, on one host."""

from collections.abc import Mapping
import dataclasses
import functools
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.toolkit.advice import tuning_xml
from nova_epyc.toolkit.cloud import inventory


class Started(NamedTuple):
    assignment: Assignment
    shape: shapes.Shape


@dataclasses.dataclass(frozen=True)
class Trial:
    flavor: inventory.Flavor
    image: inventory.Image
    host: Ledger

    @functools.cached_property
    def request(self) -> Request:
        return self.flavor.request(self.image)

    def start(self) -> Started | Refusal:
        """Place a guest, unless the host's driver would refuse to start it."""
        outcome, spec = self.host.fit(self.request), self.request.spec
        if isinstance(outcome, Refusal):
            return outcome
        if spec.uses_driver:
            try:
                shown = tuning_xml.shown(
                    self.host.host_map, self.flavor, self.image, outcome
                )
            except errors.GuestError as error:
                return Refusal(Code.MACHINE_TYPE, str(error))
            if spec.pins_l3:
                return Started(outcome, shown.shape)
        if shape := tuning_xml.stock_shape(self.flavor, self.image):
            return Started(outcome, shape)
        return Refusal(
            Code.THREADS,
            'needs a CPU topology within its hw:cpu_max_sockets, '
            'hw:cpu_max_cores and hw:cpu_max_threads; there is none',
        )

    def with_vcpus(self, vcpus: int) -> Started | None:
        return self._of(dataclasses.replace(self.flavor, vcpus=vcpus))

    def with_specs(self, changes: Mapping[str, object]) -> Started | None:
        """Try the flavor with changed extra specs. None removes a key."""
        merged = {**self.flavor.extra_specs, **changes}
        specs = {k: str(v) for k, v in merged.items() if v is not None}
        return self._of(dataclasses.replace(self.flavor, extra_specs=specs))

    def _of(self, flavor: inventory.Flavor) -> Started | None:
        try:
            outcome = Trial(flavor, self.image, self.host).start()
        except errors.FlavorError:
            return None
        return outcome if isinstance(outcome, Started) else None
