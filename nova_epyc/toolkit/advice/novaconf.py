# SPDX-License-Identifier: Apache-2.0
"""Reads the options of nova.conf that the checks need.

No message quotes a line or a value: the file holds passwords.
"""

from collections.abc import Iterable, Mapping
import pathlib
import re
import tempfile
import textwrap
from typing import Any, NamedTuple

from oslo_config import cfg
from oslo_config import types
from oslo_utils import strutils

from nova_epyc import conf
from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

DRIVER = 'epyc.EpycDriver'
#: The limit on one file. Nova's sample, with every comment, is far smaller.
MAX_BYTES = 1 << 20
#: What nova-compute reads in /etc/nova, in order. The last is devstack's.
DEFAULT_PATHS = (
    'nova.conf',
    'nova-compute.conf',
    'nova.conf.d',
    'nova-compute.conf.d',
    'nova-cpu.conf',
)
_SMALL_PAGE_KIB = 4

# Nova declares these too, but a copy is checked where Nova is not installed.
_OPTIONS: Mapping[str, list[cfg.Opt]] = {
    'DEFAULT': [
        cfg.StrOpt('compute_driver'),
        cfg.StrOpt('vcpu_pin_set'),
        cfg.IntOpt('reserved_host_cpus', min=0),
        cfg.MultiOpt('reserved_huge_pages', item_type=types.Dict()),
        cfg.IntOpt('reserved_host_memory_mb', default=512, min=0),
        cfg.FloatOpt('ram_allocation_ratio', min=0),
        cfg.FloatOpt('initial_ram_allocation_ratio', min=0),
    ],
    'compute': [cfg.StrOpt('cpu_dedicated_set'), cfg.StrOpt('cpu_shared_set')],
    'libvirt': [
        cfg.BoolOpt('cpu_power_management', default=False),
        cfg.StrOpt(
            'cpu_power_management_strategy',
            default='cpu_state',
            choices=('cpu_state', 'governor'),
        ),
        cfg.StrOpt('cpu_power_governor_low', default='powersave'),
        cfg.StrOpt('cpu_power_governor_high', default='performance'),
    ],
    'pci': [
        cfg.MultiStrOpt('device_spec'),
        cfg.MultiStrOpt('passthrough_whitelist'),
    ],
    'epyc': conf.OPTS,
}
_OPTION_NAME = re.compile(r'^[a-z]\w*(?= *[=:])', re.MULTILINE)
# oslo.config would follow these to this machine's files, or to a URL.
_INCLUDE = re.compile(r'^(?=config[-_](dir|file|source)\b)', re.MULTILINE)


class NovaConf(NamedTuple):
    """The options that the checks need. An option that is not set is None."""

    driver: str | None
    dedicated: Mask | None
    shared: Mask | None
    vcpu_pin_set: Mask | None
    reserved_cpus: int | None
    #: ``reserved_huge_pages``: huge page counts, by node and size in KiB.
    reserved_pages: Mapping[tuple[int, int], int]
    #: The KiB that the same option keeps for the host in small pages, by node.
    reserved_small_kib: Mapping[int, int]
    passthrough: bool
    reserved_memory_mib: int
    ram_ratio: float | None
    ccx_per_ccd: int | None
    #: How Nova powers free dedicated CPUs down: ``cpu_state`` or ``governor``.
    power_strategy: str | None
    #: The governors of free and of busy CPUs, under the ``governor`` strategy.
    low_governor: str
    high_governor: str


def drop_ins(names: Iterable[str]) -> list[str]:
    """Return the names in a directory that oslo.config reads, in its order."""
    return sorted(
        name
        for name in names
        if name.endswith('.conf') and not name.startswith('.')
    )


def read(files: Mapping[str, str]) -> NovaConf:
    """Parse files, given as texts by name. A later file wins."""
    options = _parse(files)

    def get(section: str, name: str, kind: str = 'a number') -> Any:
        group = options if section == 'DEFAULT' else options[section]
        try:
            return group[name]
        except (ValueError, cfg.Error, RecursionError):
            raise errors.InputError(
                f'[{section}] {name} is not {kind} that Nova accepts'
            ) from None

    def cpus(section: str, name: str) -> Mask | None:
        text = get(section, name, 'a list of CPUs')
        try:
            return cpuset.parse(text) if text else None
        except errors.TopologyError:
            raise errors.InputError(
                f'[{section}] {name} is not a list such as 4-63,68-127, '
                f'within the limit of {cpuset.MAX_CPUS} CPUs and with no '
                f'comment after it'
            ) from None

    pages = _pages(get('DEFAULT', 'reserved_huge_pages', 'a value'))
    strategy = None
    if get('libvirt', 'cpu_power_management', 'a boolean'):
        strategy = get('libvirt', 'cpu_power_management_strategy', 'a name')
    return NovaConf(
        driver=get('DEFAULT', 'compute_driver', 'a name'),
        vcpu_pin_set=cpus('DEFAULT', 'vcpu_pin_set'),
        reserved_cpus=get('DEFAULT', 'reserved_host_cpus'),
        reserved_pages={
            (node, kib): count
            for (node, kib), count in pages.items()
            if kib != _SMALL_PAGE_KIB
        },
        reserved_small_kib={
            node: kib * count
            for (node, kib), count in pages.items()
            if kib == _SMALL_PAGE_KIB
        },
        passthrough=any(
            get('pci', 'device_spec', 'a value')
            or get('pci', 'passthrough_whitelist', 'a value')
            or ()
        ),
        dedicated=cpus('compute', 'cpu_dedicated_set'),
        shared=cpus('compute', 'cpu_shared_set'),
        reserved_memory_mib=get('DEFAULT', 'reserved_host_memory_mb') or 0,
        ram_ratio=get('DEFAULT', 'ram_allocation_ratio')
        or get('DEFAULT', 'initial_ram_allocation_ratio'),
        ccx_per_ccd=get('epyc', 'ccx_per_ccd'),
        power_strategy=strategy,
        low_governor=get('libvirt', 'cpu_power_governor_low', 'a name'),
        high_governor=get('libvirt', 'cpu_power_governor_high', 'a name'),
    )


def _pages(
    entries: list[Mapping[str, str]] | None,
) -> dict[tuple[int, int], int]:
    def kib(size: str) -> int:
        if size.isdecimal():
            return int(size)
        return int(strutils.string_to_bytes(size)) // 1024

    try:
        return {
            (int(entry['node']), kib(entry['size'])): int(entry['count'])
            for entry in entries or ()
        }
    except (KeyError, ValueError, OverflowError):
        raise errors.InputError(
            '[DEFAULT] reserved_huge_pages is not like node:0,size:1GB,count:2'
        ) from None


def _parse(files: Mapping[str, str]) -> cfg.ConfigOpts:
    options = cfg.ConfigOpts()
    for section, declared in _OPTIONS.items():
        options.register_opts(
            declared, None if section == 'DEFAULT' else section
        )
    # oslo.config reads only files, and a text may come from an archive.
    with tempfile.TemporaryDirectory() as folder:
        names = {}
        for number, (name, text) in enumerate(files.items()):
            if len(text) > MAX_BYTES:
                raise errors.InputError(
                    f'{name}: larger than the limit of {MAX_BYTES >> 20} MiB'
                )
            path = pathlib.Path(folder, str(number))
            text = _INCLUDE.sub('ignored_', textwrap.dedent(text))
            path.write_text(text, errors='replace')
            names[str(path)] = name
        try:
            options(
                [],
                default_config_files=list(names),
                default_config_dirs=[],
                use_env=False,
            )
        except cfg.ConfigFileParseError as error:
            line = re.findall(r':(\d+), ', str(error.msg))[0]
            raise errors.InputError(
                f'{names[error.config_file]}: Nova cannot read line {line}; '
                f'it must be a [section], or an option in one, not indented'
            ) from None
    # A $name may stand for any option of [DEFAULT].
    for name in set(_OPTION_NAME.findall('\n'.join(files.values()))):
        if name not in options:
            options.register_opt(cfg.StrOpt(name))
    return options
