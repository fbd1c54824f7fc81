# SPDX-License-Identifier: Apache-2.0
"""The seams that nova-scheduler installs when it loads our filter."""

from nova_epyc.scheduler import alternates
from nova_epyc.scheduler import eligible_hosts
from nova_epyc.scheduler import multi_create
from nova_epyc.scheduler import retries
from nova_epyc.scheduler.in_flight import races
from nova_epyc.seams import pci_affinity

SEAMS = (
    eligible_hosts.SEAM,
    pci_affinity.SEAM,
    multi_create.SEAM,
    retries.SEAM,
    races.SEAM,
    alternates.SEAM,
)
