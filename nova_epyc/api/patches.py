# SPDX-License-Identifier: Apache-2.0
"""The seams that nova-api installs when it loads the validators."""

from nova_epyc.api import extra_specs
from nova_epyc.api import servers

SEAMS = (servers.SEAM, extra_specs.SEAM)
