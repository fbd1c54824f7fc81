# SPDX-License-Identifier: Apache-2.0
"""Have Nova and the driver write each sample's XML, for KVM on real parts.

``python -m lab.sample_xml FILE`` writes a JSON object of XML by name. It is
a program of its own because Nova's test framework takes over its process.
"""

from nova_epyc.testing import cloud  # isort: skip

import json
import pathlib
import sys

from lxml import etree
from nova.tests.fixtures import libvirt as fakelibvirt

from lab import samples
from nova_epyc.testing import machine


def _machine(host: str) -> machine.Machine:
    if host == samples.REFERENCE:
        built = machine.reference()
    else:
        part, _, nps = host.partition('/')
        built = machine.named(part, nps=nps or '1', memory_gib=2048)
    capabilities = etree.Element('domainCapabilities')
    capabilities.append(machine.domain_cpu_element(built))
    [named] = capabilities.findall('cpu/mode[@name="custom"]')
    etree.SubElement(named, 'model', usable='yes').text = 'EPYC-Genoa-v1'
    xml = etree.tostring(capabilities, encoding='unicode')
    return built.but(domain_capabilities=xml)


def _xml(nova: cloud.Cloud, sample: samples.Sample) -> str:
    if model := sample.cpu_model:
        nova.flags(cpu_mode='custom', cpu_models=[model], group='libvirt')
    else:
        nova.flags(cpu_mode='host-passthrough', cpu_models=[], group='libvirt')
    kind = sample.host, model, sample.snp, sample.gpus
    host = '-'.join(map(str, kind)).replace('/', '-').lower()
    if host not in nova.hypervisors:
        sev = ('sev', 'sev-snp') if sample.snp else ()
        pci = fakelibvirt.HostPCIDevicesInfo(sample.gpus, num_pfs=0, num_vfs=0)
        nova.add_host(host, _machine(sample.host).but(sev=sev, pci=pci))
    image = {'hw_machine_type': 'q35'} if sample.q35 else {}
    if sample.snp:
        image |= {'hw_firmware_type': 'uefi', 'hw_firmware_stateless': 'true'}
    pairs = f'cpu_policy=dedicated {sample.specs}'.split()
    specs = {f'hw:{k}': v for k, v in (pair.split('=') for pair in pairs)}
    if sample.gpus:
        specs['pci_passthrough:alias'] = f'gpu:{sample.gpus}'
    server = nova.boot(
        nova.flavor(sample.vcpus, specs, sample.memory_gib * 1024),
        nova.image(**image) if image else None,
        host=host,
    )
    if server['status'] != 'ACTIVE':
        sys.exit(f'{sample.name}: {server["fault"]["message"]}')
    xml = nova.xml(server)
    nova.delete(server)
    return xml


def main() -> None:
    with cloud.Cloud.running() as nova:
        gpu = {
            'vendor_id': fakelibvirt.PCI_VEND_ID,
            'product_id': fakelibvirt.PCI_PROD_ID,
        }
        alias = {**gpu, 'name': 'gpu', 'device_type': 'type-PCI'}
        nova.flags(
            device_spec=[json.dumps(gpu)],
            alias=[json.dumps(alias)],
            group='pci',
        )
        written = {sample.name: _xml(nova, sample) for sample in samples.ALL}
    pathlib.Path(sys.argv[1]).write_text(json.dumps(written))


if __name__ == '__main__':
    main()
