# SPDX-License-Identifier: Apache-2.0
"""Finds a guest's fits by trying everything. It shares no allocator code."""

import itertools
import math


def _subsets(items):
    for size in range(1, len(items) + 1):
        yield from itertools.combinations(items, size)


def _holds(host, flavor, index, cores_by_l3):
    """Whether so many cores in each L3 domain would hold a cell."""
    vcpus = flavor.cells[index][0]
    per_core = 1 if flavor.one_per_core else host.threads
    share = flavor.vcpus // flavor.domains if flavor.domains else 0
    if share:
        each = math.ceil(share / per_core)
        if sum(n >= each for n in cores_by_l3) < vcpus // share:
            return False
        used = each * (vcpus // share)
    else:
        used = math.ceil(vcpus / per_core)
    if flavor.emulator and index == 0:
        used += flavor.realtime or used * per_core == vcpus
    return sum(cores_by_l3) >= used


def cell_fit(host, flavor, index, free):
    """The fewest units, then CPUs, that a cell could own among these CPUs.

    At ``core`` the units are the L3 domains that the cores are in.
    """
    fits = []
    if flavor.level in ('ccd', 'ccx'):
        offered = [unit for unit in host.units(flavor.level) if unit <= free]
        for units in _subsets(offered):
            cpus = set().union(*units)
            sizes = [len(l3) // host.threads for l3 in host.l3s if l3 <= cpus]
            if _holds(host, flavor, index, sizes):
                fits.append((len(units), len(cpus)))
    else:
        most = [sum(c <= l3 & free for c in host.cores) for l3 in host.l3s]
        for sizes in itertools.product(*(range(n + 1) for n in most)):
            if _holds(host, flavor, index, sizes):
                fits.append((sum(map(bool, sizes)), sum(sizes) * host.threads))
        if fits:
            return min(fits)[0], min(cpus for _, cpus in fits)
    return min(fits, default=None)


def fits(host, flavor, free, pages, accepts=lambda nodes: True):
    """The total units of every possible choice of nodes."""
    table = {
        (index, node): gib <= pages[node]
        and cell_fit(host, flavor, index, cpus & free)
        for index, (_, gib) in enumerate(flavor.cells)
        for node, cpus in host.nodes.items()
    }
    found = []
    for nodes in itertools.permutations(host.nodes, len(flavor.cells)):
        cells = [table[pair] for pair in enumerate(nodes)]
        if all(cells) and accepts(frozenset(nodes)):
            fenced = sum(c[1] for c in cells) - flavor.vcpus - flavor.emulator
            if flavor.max_fenced is None or fenced <= flavor.max_fenced:
                found.append(sum(c[0] for c in cells))
    return found
