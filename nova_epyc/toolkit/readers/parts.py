# SPDX-License-Identifier: Apache-2.0
"""Hosts made from a part number, such as ``2x7742``."""

import dataclasses
import re

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model

NPS_MODES = ('0', '1', '2', '4', 'l3')

_GIB_IN_KIB = 1024 * 1024


@dataclasses.dataclass(frozen=True)
class Part:
    generation: str
    ccds: int
    cores_per_l3: int


# The X and F parts are from AMD's table of processor specifications, as kept
# in github.com/felixsteinke/cpu-spec-dataset (amd-cpus.csv at 4c08d88). It
# gives cores and L3 size. A CCD has 32 MB of L3, or 96 MB on an X part.
# Turin's are from a copy of Wikipedia's "AMD Epyc 9005 series" table, which
# gives CCDs too. Two other lists agree with it on cores and L3 size.
PARTS = {
    '7451': Part('naples', 4, 3),
    '7551': Part('naples', 4, 4),
    '7601': Part('naples', 4, 4),
    '7302': Part('rome', 4, 2),
    '7402': Part('rome', 4, 3),
    '7502': Part('rome', 4, 4),
    '7642': Part('rome', 8, 3),
    '7702': Part('rome', 8, 4),
    '7742': Part('rome', 8, 4),
    '7F32': Part('rome', 4, 1),
    '7F52': Part('rome', 8, 1),
    '7F72': Part('rome', 6, 2),
    '7313': Part('milan', 4, 4),
    '7443': Part('milan', 4, 6),
    '7513': Part('milan', 4, 8),
    '7543': Part('milan', 8, 4),
    '7643': Part('milan', 8, 6),
    '7713': Part('milan', 8, 8),
    '7763': Part('milan', 8, 8),
    '72F3': Part('milan', 8, 1),
    '73F3': Part('milan', 8, 2),
    '74F3': Part('milan', 8, 3),
    '75F3': Part('milan', 8, 4),
    '7373X': Part('milan', 8, 2),
    '7473X': Part('milan', 8, 3),
    '7573X': Part('milan', 8, 4),
    '7773X': Part('milan', 8, 8),
    '9354': Part('genoa', 8, 4),
    '9454': Part('genoa', 8, 6),
    '9554': Part('genoa', 8, 8),
    '9654': Part('genoa', 12, 8),
    '9174F': Part('genoa', 8, 2),
    '9274F': Part('genoa', 8, 3),
    '9374F': Part('genoa', 8, 4),
    '9474F': Part('genoa', 8, 6),
    '9184X': Part('genoa', 8, 2),
    '9384X': Part('genoa', 8, 4),
    '9684X': Part('genoa', 12, 8),
    '8534': Part('bergamo', 4, 8),
    '9754': Part('bergamo', 8, 8),
    '9555': Part('turin', 8, 8),
    '9655': Part('turin', 12, 8),
    '9755': Part('turin', 16, 8),
    '9175F': Part('turin', 16, 1),
    '9275F': Part('turin', 8, 3),
    '9375F': Part('turin', 8, 4),
    '9475F': Part('turin', 8, 6),
    '9575F': Part('turin', 8, 8),
    '9965': Part('turin-dense', 12, 16),
}

#: Matches a part's name, known or not: ``2x7742``, ``2 x EPYC 7543P``.
NAME = re.compile(
    r'(?=[0-9]|amd|epyc)(?:(?P<sockets>[0-9]{1,3}) ?[x\xd7*] ?(?=\w))?'
    r'(?:amd[ _-]?)?(?:epyc[ _-]?)?(?P<part>[\w -]*?)P?',
    re.IGNORECASE,
)


def named(
    name: str,
    *,
    nps: str | None = None,
    smt: bool = True,
    memory_gib: int = 256,
    huge_pages: int = 0,
) -> model.Host:
    """Return the host for a name such as ``2x7742``. See ``synthetic``."""
    match = NAME.fullmatch(name)
    part = match and PARTS.get(match['part'].upper())
    if not match or not part or match['sockets'] not in (None, '1', '2'):
        raise errors.TopologyError(
            f'{name!r} is not a known part; write 1x or 2x and one of '
            f'{", ".join(PARTS)}'
        )
    return synthetic(
        part,
        sockets=int(match['sockets'] or 1),
        nps=nps,
        smt=smt,
        memory_gib=memory_gib,
        huge_pages=huge_pages,
    )


def synthetic(
    part: Part,
    *,
    sockets: int = 2,
    nps: str | None = None,
    smt: bool = True,
    memory_gib: int = 256,
    huge_pages: int = 0,
) -> model.Host:
    """Return a host numbered as in Linux: first threads, then the rest.

    :param nps: One of ``NPS_MODES``. The default is 1, or 4 on Naples.
    :param memory_gib: Of the whole host, divided evenly among its nodes.
    :param huge_pages: How many GiB of the memory are in 1 GiB pages.
    """
    generation = generations.BY_NAME[part.generation]
    l3s_per_socket = part.ccds * (generation.l3s_per_ccd or 1)
    l3s = sockets * l3s_per_socket
    cores = l3s * part.cores_per_l3
    nps = nps or ('4' if generation.name == 'naples' else '1')
    if nps not in NPS_MODES:
        raise errors.TopologyError(
            f'NPS mode {nps!r} is not one of {", ".join(NPS_MODES)}'
        )
    if nps in ('2', '4') and part.ccds % int(nps):
        raise errors.TopologyError(
            f'{part.ccds} CCDs do not divide into {nps} nodes'
        )
    if not 0 <= huge_pages <= memory_gib:
        raise errors.TopologyError(
            f'{huge_pages} huge pages of 1 GiB do not fit in {memory_gib} GiB'
        )
    nodes = l3s if nps == 'l3' else sockets * int(nps) or 1

    cpus = []
    caches = [0] * l3s
    for core in range(cores):
        threads = [core, core + cores] if smt else [core]
        siblings = cpuset.of(threads)
        caches[core // part.cores_per_l3] |= siblings
        socket, node = core * sockets // cores, core * nodes // cores
        cpus += [builder.Cpu(cpu, socket, node, siblings) for cpu in threads]

    def distance(a: int, b: int) -> int:
        if a * sockets // nodes != b * sockets // nodes:
            return 32
        if a == b:
            return 10
        if generation.name == 'naples':
            return 16
        return 11 if nps == 'l3' else 12

    memory = memory_gib * _GIB_IN_KIB // nodes
    huge = huge_pages // nodes
    pages = (
        model.PagePool(4, (memory - huge * _GIB_IN_KIB) // 4),
        model.PagePool(2048, 0),
        model.PagePool(_GIB_IN_KIB, huge),
    )
    return builder.build(
        cpus,
        caches,
        [
            model.Node(
                id=node,
                memory_kib=memory,
                pages=pages,
                distances={n: distance(node, n) for n in range(nodes)},
            )
            for node in range(nodes)
        ],
        generation,
    )
