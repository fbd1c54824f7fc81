# SPDX-License-Identifier: Apache-2.0
"""Chooses a CPU model under which Linux reads the guest's shape correctly.

Linux reads AMD's thread and cache layout only with ``topoext``, which
``host-passthrough`` leaves off. It is never written for a named model. QEMU's
EPYC models have it, yet libvirt refuses to start most of them if it is
required, because QEMU does not report it. Other models lack the CPUID leaves
that it announces, so Linux would find no L3 at all.

Under ``host-passthrough`` QEMU also shows a generic 16 MiB L3, so the host's
own named model takes its place, with what a named model would take away.
"""

from collections.abc import Mapping
import dataclasses
import re

from nova_epyc import errors
from nova_epyc.core.guest import shapes
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import safexml

#: Feature names, each with ``require`` or ``disable``.
Features = Mapping[str, str]

TOPOEXT = 'topoext'
#: Intel's ARCH_CAPABILITIES register and its bits. KVM emulates it on AMD,
#: where it can crash Windows. QEMU reports it there only before 10.1.
ARCH_CAPABILITIES = frozenset(
    {
        'arch-capabilities',
        'bhi-no',
        'fb-clear',
        'fbsdp-no',
        'gds-no',
        'ibrs-all',
        'its-no',
        'mds-no',
        'pbrsb-no',
        'pschange-mc-no',
        'psdp-no',
        'rdctl-no',
        'rfds-clear',
        'rfds-no',
        'rsba',
        'sbdr-ssdp-no',
        'skip-l1dfl-vmentry',
        'ssb-no',
        'taa-no',
        'tsx-ctrl',
    }
)
#: Features that QEMU gives a migrating guest on an AMD host, although it may
#: not report them. libvirt must not compare them with the destination's.
UNREPORTED = ARCH_CAPABILITIES | {TOPOEXT}

_VARIANT = re.compile(r'(-IBPB|-v[0-9]+)+$')
# invtsc blocks live migration, so libvirt drops it from host-model too.
_NOT_COPIED = ARCH_CAPABILITIES | {'invtsc'}
# What QEMU's EPYC-Rome has and its EPYC lacks, under libvirt's names.
_ROME_ADDS = (
    'amd-stibp',
    'clwb',
    'clzero',
    'ibpb',
    'npt',
    'nrip-save',
    'perfctr_core',
    'rdpid',
    'umip',
    'wbnoinvd',
    'xsaveerptr',
    'xsaves',
)


@dataclasses.dataclass(frozen=True)
class HostCpu:
    """What a host's CPU, libvirt and QEMU can give a guest."""

    vendor: str | None = None
    #: The model and the features that ``host-model`` expands to.
    model: str | None = None
    features: Features = dataclasses.field(default_factory=dict)
    #: Each named model, and whether the host has all its features.
    usable: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    #: The features that each unusable model misses, where libvirt says.
    blockers: Mapping[str, tuple[str, ...]] = dataclasses.field(
        default_factory=dict
    )
    #: Whether libvirt can set a guest's address width, as from 8.7.
    sets_address_width: bool = True
    #: Whether libvirt can limit the host's address width, as from 9.3.
    limits_address_width: bool = True
    #: The widest address that libvirt lets a guest emulate, if it says.
    address_bits: int | None = None
    #: Whether libvirt (10.7) and QEMU (7.1) can turn off DMA translation.
    sets_dma_translation: bool = True


@dataclasses.dataclass(frozen=True)
class GuestCpu:
    """The mode, model and features of a guest's ``<cpu>``."""

    #: Nova's ``cpu_mode``; None where libvirt is left to choose.
    mode: str | None
    model: str | None = None
    features: Features = dataclasses.field(default_factory=dict)


def read(text: str) -> HostCpu:
    """Return the host CPU that ``virsh domcapabilities`` describes."""
    root = safexml.parse(text, 'domainCapabilities')
    own, named = 'cpu/mode[@name="host-model"]', 'cpu/mode[@name="custom"]'
    return HostCpu(
        vendor=root.findtext(f'{own}/vendor'),
        model=root.findtext(f'{own}/model'),
        features={
            feature.get('name', ''): feature.get('policy', 'require')
            for feature in root.iterfind(f'{own}/feature')
        },
        usable={
            model.text or '': model.get('usable') != 'no'
            for model in root.iterfind(f'{named}/model')
        },
        blockers={
            blockers.get('model', ''): tuple(
                feature.get('name', '') for feature in blockers
            )
            for blockers in root.iterfind(f'{named}/blockers')
        },
    )


def age(model: str | None) -> int:
    """Return a model's index among the EPYC models, oldest first, or -1."""
    base = _VARIANT.sub('', model or '')
    models = generations.GUEST_MODELS
    return models.index(base) if base in models else -1


def up_to(generation: generations.Generation | None) -> tuple[str, ...]:
    """Return the EPYC models that a generation can run; all for None."""
    newest = age(generation.guest_model) + 1 if generation else None
    return generations.GUEST_MODELS[:newest]


def _is_called_plain_epyc(
    host: HostCpu, generation: generations.Generation | None
) -> bool:
    """Return whether libvirt calls a Rome or later host plain EPYC.

    libvirt does so when the host lacks a feature of its own model.
    """
    return (
        age(host.model) == 0
        and generation is not None
        and age(generation.guest_model) > 0
        and 'EPYC-Rome' in host.usable
    )


def _own_model(
    host: HostCpu, generation: generations.Generation | None
) -> str | None:
    """Return the named EPYC model that is closest to the host, if any."""
    if _is_called_plain_epyc(host, generation):
        return 'EPYC-Rome'
    return host.model if age(host.model) >= 0 else None


def offered(
    host: HostCpu, generation: generations.Generation | None
) -> tuple[str, ...]:
    """Return the EPYC models that a flavor may name on a host.

    libvirt calls a host's own model, and older ones, unusable when the host
    lacks a feature or two. Such models are offered, without those features.
    """
    own = _own_model(host, generation)
    return tuple(
        sorted(
            name
            for name, usable in host.usable.items()
            if name.startswith('EPYC')
            and (usable or 0 <= age(name) <= age(own))
        )
    )


def _missing_features(
    name: str, host: HostCpu, generation: generations.Generation | None
) -> list[str]:
    """Return the features to disable for a model to start on a host."""
    if host.usable.get(name):
        return []
    missing = [k for k, policy in host.features.items() if policy == 'disable']
    if name in host.blockers:
        return [*missing, *host.blockers[name]]
    if _is_called_plain_epyc(host, generation):
        has = {*host.features}
        if host.model == 'EPYC-IBPB':
            has.add('ibpb')
        missing += [each for each in _ROME_ADDS if each not in has]
    return missing


def _offered_name(
    wanted: str, host: HostCpu, generation: generations.Generation | None
) -> str:
    """Return libvirt's spelling of a model, or raise GuestError."""
    names = offered(host, generation)
    name = next((n for n in names if n.lower() == wanted.lower()), None)
    if name is None:
        raise errors.GuestError(
            f'needs hw:epyc_cpu_model={wanted}; this host offers '
            f'{", ".join(names) or "no EPYC model"}'
        )
    return name


def _replacement(
    wanted: str,
    configured: GuestCpu,
    host: HostCpu,
    generation: generations.Generation | None,
) -> tuple[str | None, Features]:
    """Return the model that replaces nova.conf's, and the features to add."""
    passthrough = configured.mode == 'host-passthrough'
    # KVM turns svm off in a named model. host-model lists it only to say
    # that the host has no nested virtualisation.
    nested = (
        {'svm': host.features.get('svm', 'require')} if passthrough else {}
    )
    if wanted != 'auto':
        return _offered_name(wanted, host, generation), nested
    if passthrough and host.sets_address_width:
        own = {k: v for k, v in host.features.items() if k not in _NOT_COPIED}
        return _own_model(host, generation), own | nested
    return None, {}


def choose(
    wanted: str,
    configured: GuestCpu,
    host: HostCpu,
    generation: generations.Generation | None = None,
) -> GuestCpu:
    """Apply ``hw:epyc_cpu_model`` to the CPU that nova.conf gives.

    The operator's own flags win over those that are added here.

    :raises GuestError: if the host does not offer a named model.
    """
    if wanted == 'host':
        return configured
    name, added = _replacement(wanted, configured, host, generation)
    if name:
        missing = dict.fromkeys(
            _missing_features(name, host, generation), 'disable'
        )
        features = {**added, **missing, **configured.features}
        # Operators add it for host-passthrough, where libvirt checks nothing.
        if features.get(TOPOEXT) == 'require':
            del features[TOPOEXT]
        return GuestCpu('custom', name, features)
    if configured.mode == 'host-passthrough' and host.vendor == 'AMD':
        features = {TOPOEXT: 'require', **configured.features}
        return dataclasses.replace(configured, features=features)
    return configured


def seen_model(
    cpu: GuestCpu, host: HostCpu, generation: generations.Generation | None
) -> str | None:
    """Return the model whose family and number the guest reads in CPUID."""
    if cpu.mode == 'host-passthrough' and generation:
        return generation.guest_model
    if cpu.mode in ('host-passthrough', 'host-model'):
        return host.model
    return cpu.model


def shows_dies(cpu: GuestCpu, host: HostCpu) -> bool:
    """Return whether Linux sees an L3 for each die under a guest CPU."""
    if host.vendor != 'AMD':
        return True
    topoext = cpu.features.get(TOPOEXT)
    if cpu.mode == 'host-passthrough':
        return topoext == 'require'
    model = host.model if cpu.mode == 'host-model' else cpu.model
    return (model or '').startswith('EPYC') and topoext != 'disable'


def hides_dies(model: str | None, shape: shapes.Shape) -> bool:
    """Return whether Linux would group a guest's vCPUs across its dies.

    Under the plain EPYC model, Linux gives an L3 to every 8 APIC ids.
    """
    size = shape.cores * shape.threads
    return age(model) == 0 and size < shape.vcpus and shape.apic_id(size) < 8
