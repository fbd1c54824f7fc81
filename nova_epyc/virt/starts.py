# SPDX-License-Identifier: Apache-2.0
"""Keeps Nova's record of an instance true as the driver starts its domain."""

from collections.abc import Iterator
import contextlib
from typing import Any

from nova import objects
from nova.compute import task_states
import nova.context
from nova.virt.libvirt import utils

from nova_epyc.core.flavor import chosen_cells
from nova_epyc.core.guest import addressing
from nova_epyc.seams import convert

_MACHINE_TYPE = 'image_hw_machine_type'


def apply_cross_cell_claim(context: Any, instance: Any) -> None:
    """Give an instance that comes from another Nova cell its claimed CPUs.

    Nova's conductor sends a copy of the instance from before the claim, so
    Nova would start any guest on the CPUs that it had on its last host.
    """
    # A resize within a Nova cell spawns nothing.
    if instance.task_state == task_states.RESIZE_FINISH:
        move = objects.MigrationContext.get_by_instance_uuid(
            context, instance.uuid
        )
        instance.numa_topology = move.new_numa_topology


def record_cells(instance: Any) -> bool:
    """Write the cells that the host chose in the instance's own flavor.

    :returns: Whether the instance changed, and so needs saving.
    """
    flavor, topology = instance.flavor, instance.numa_topology
    if not (topology and convert.spec_of(flavor).max_nodes):
        return False
    image = instance.image_meta.properties
    # Nova refuses a flavor and an image that both have a number of cells.
    if image.get('hw_numa_nodes'):
        specs = chosen_cells.remove(flavor.extra_specs)
    else:
        specs = chosen_cells.add(flavor.extra_specs, len(topology.cells))
    if specs == flavor.extra_specs:
        return False
    # In a cold migration the old flavor is the same object.
    flavor = flavor.obj_clone()
    flavor.extra_specs = specs
    flavor.obj_reset_changes()
    instance.flavor = flavor
    return True


def record_cells_on_host(host: str) -> None:
    """Do ``record_cells`` for the guests that an earlier release started."""
    for instance in objects.InstanceList.get_by_host(
        nova.context.get_admin_context(),
        host,
        expected_attrs=['flavor', 'numa_topology', 'system_metadata'],
    ):
        # Another service may be changing the flavor of a busy instance.
        if not instance.task_state and record_cells(instance):
            instance.save()


def bootable_image(instance: Any, image_meta: Any) -> Any:
    """Return an image's properties, less those that the guest is too wide for.

    By the time that the driver sees the image of a rebuild, Nova has destroyed
    the guest's disk. It is then too late to refuse the image.
    """
    if not _is_wide(instance):
        return image_meta
    image_meta = image_meta.obj_clone()
    if 'q35' not in (utils.get_machine_type(image_meta) or ''):
        image_meta.properties.hw_machine_type = 'q35'
    if image_meta.properties.get('hw_viommu_model'):
        image_meta.properties.hw_viommu_model = 'intel'
    return image_meta


def record_image(instance: Any, image_meta: Any) -> None:
    """Keep what ``bootable_image`` chose, for the guest's later starts."""
    if _is_wide(instance):
        for name in 'hw_machine_type', 'hw_viommu_model':
            if value := image_meta.properties.get(name):
                instance.system_metadata[f'image_{name}'] = value


def _is_wide(instance: Any) -> bool:
    flavor = instance.flavor
    return addressing.needs_q35(flavor.vcpus) and (
        convert.spec_of(flavor).pins_l3
    )


@contextlib.contextmanager
def keeping_record(instance: Any) -> Iterator[None]:
    """Put back the CPU and the machine type that building any XML records.

    The end of a rescue restores the guest's own XML, but not Nova's record.
    """
    if not convert.spec_of(instance.flavor).uses_driver:
        yield
        return
    model = instance.vcpu_model and instance.vcpu_model.obj_clone()
    machine_type = instance.system_metadata.get(_MACHINE_TYPE)
    try:
        yield
    finally:
        instance.vcpu_model = model
        if machine_type:
            instance.system_metadata[_MACHINE_TYPE] = machine_type
        else:
            instance.system_metadata.pop(_MACHINE_TYPE, None)
