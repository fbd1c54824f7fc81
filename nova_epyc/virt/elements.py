# SPDX-License-Identifier: Apache-2.0
"""The libvirt elements that Nova's config classes lack."""

from collections.abc import Callable
from typing import Any, Self

from lxml import etree
from nova.virt.libvirt import config


class Extension:
    @classmethod
    def extending(cls, original: Any, **values: object) -> Self:
        """Copy one of Nova's objects into this class, with more values."""
        extended = cls.__new__(cls)
        vars(extended).update(vars(original), **values)
        return extended


class CpuWithDies(Extension, config.LibvirtConfigGuestCPU):
    """A ``<cpu>`` with dies, whose ``cores`` are those of one die."""

    dies = 1

    def format_dom(self) -> Any:
        cpu = super().format_dom()
        topology = cpu.find('topology')
        others = dict(topology.attrib)
        topology.attrib.clear()
        topology.set('sockets', others.pop('sockets'))
        topology.set('dies', str(self.dies))
        topology.attrib.update(others)
        return cpu


class NumaCell(Extension, config.LibvirtConfigGuestCPUNUMACell):
    """A NUMA ``<cell>`` with distances."""

    #: The distance from this cell to each cell, in order.
    distances: tuple[int, ...] = ()

    def format_dom(self) -> Any:
        cell = super().format_dom()
        table = etree.SubElement(cell, 'distances')
        for other, value in enumerate(self.distances):
            etree.SubElement(table, 'sibling', id=str(other), value=str(value))
        return cell


class MaxPhysAddr(config.LibvirtConfigGuestCPUMaxPhysAddr):
    """A ``<maxphysaddr>`` with a limit."""

    #: The most of the host's bits that ``passthrough`` shows.
    limit: int | None = None

    def format_dom(self) -> Any:
        width = super().format_dom()
        if self.limit:
            width.set('limit', str(self.limit))
        return width


class Iommu(config.LibvirtConfigGuestIOMMU):
    """An ``<iommu>`` whose DMA translation can be turned off."""

    dma_translation = True

    def format_dom(self) -> Any:
        iommu = super().format_dom()
        if not self.dma_translation:
            iommu.find('driver').set('dma_translation', 'off')
        return iommu


class PvSpinlock(config.LibvirtConfigGuestFeature):
    def __init__(self) -> None:
        super().__init__('pvspinlock')

    def format_dom(self) -> Any:
        feature = super().format_dom()
        feature.set('state', 'on')
        return feature


class KvmFeatures(config.LibvirtConfigGuestFeature):
    """A ``<kvm>`` element that turns on the features that it is given."""

    def __init__(self, *names: str) -> None:
        super().__init__('kvm')
        self.names = names

    def format_dom(self) -> Any:
        kvm = super().format_dom()
        for name in self.names:
            etree.SubElement(kvm, name, state='on')
        return kvm


class StaticBalloon(Extension, config.LibvirtConfigMemoryBalloon):
    """A balloon that reports statistics and gives no free page back."""

    def format_dom(self) -> Any:
        balloon = super().format_dom()
        balloon.attrib.pop('freePageReporting', None)
        balloon.attrib.pop('autodeflate', None)
        return balloon


class EditedDomain(Extension, config.LibvirtConfigGuest):
    """A ``<domain>`` that a function changes once Nova has written it."""

    edit: Callable[[Any], Any]

    def format_dom(self) -> Any:
        return self.edit(super().format_dom())


class Written(config.LibvirtConfigObject):
    """A config object for an element that is already written."""

    def __init__(self, element: Any) -> None:
        super().__init__(root_name=element.tag)
        self.element = element

    def format_dom(self) -> Any:
        return self.element
