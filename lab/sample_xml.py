# SPDX-License-Identifier: Apache-2.0
"""Have Nova and the driver write each sample's XML, for KVM on real parts.

``python -m lab.sample_xml FILE`` writes a JSON object of XML by name. It is
a program of its own because Nova's test framework takes over its process.
"""

from nova_epyc.testing import cloud  # isort: skip

import json
import pathlib
import sys

from lab import samples
from nova_epyc.testing import machine


def _machine(host: str) -> machine.Machine:
    if host == samples.REFERENCE:
        return machine.reference()
    part, _, nps = host.partition('/')
    return machine.named(part, nps=nps or '1', memory_gib=2048)


def _xml(nova: cloud.Cloud, sample: samples.Sample) -> str:
    host = sample.host.replace('/', '-')
    if host not in nova.hypervisors:
        nova.add_host(host, _machine(sample.host))
    pairs = f'cpu_policy=dedicated {sample.specs}'.split()
    specs = {f'hw:{k}': v for k, v in (pair.split('=') for pair in pairs)}
    server = nova.boot(
        nova.flavor(sample.vcpus, specs, sample.memory_gib * 1024),
        nova.image(hw_machine_type='q35') if sample.q35 else None,
        host=host,
    )
    if server['status'] != 'ACTIVE':
        sys.exit(f'{sample.name}: {server["fault"]["message"]}')
    xml = nova.xml(server)
    nova.delete(server)
    return xml


def main() -> None:
    with cloud.Cloud.running() as nova:
        # The mode that the driver replaces with a named model.
        nova.flags(cpu_mode='host-passthrough', group='libvirt')
        written = {sample.name: _xml(nova, sample) for sample in samples.ALL}
    pathlib.Path(sys.argv[1]).write_text(json.dumps(written))


if __name__ == '__main__':
    main()
