# SPDX-License-Identifier: Apache-2.0
"""``EpycDriver``: Nova's libvirt driver, aware of L3 domains."""

from typing import Any

from nova import exception
from nova.objects import fields
from nova.virt import hardware
from nova.virt.libvirt import driver
from oslo_log import log as logging

from nova_epyc import conf
from nova_epyc import errors
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import emulator
from nova_epyc.core.guest import view
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.seams import encryption
from nova_epyc.virt import devices
from nova_epyc.virt import fences
from nova_epyc.virt import guest_config
from nova_epyc.virt import holdings
from nova_epyc.virt import io_thread_moves
from nova_epyc.virt import patches
from nova_epyc.virt import power
from nova_epyc.virt import starts
from nova_epyc.virt import survey
from nova_epyc.virt.homes import balancer
from nova_epyc.virt.homes import repinning

LOG = logging.getLogger(__name__)

_X86 = (fields.Architecture.X86_64, fields.Architecture.I686)


class EpycDriver(driver.LibvirtDriver):
    """Publishes the host map, and shows guests the truth about their pins.

    The claim seam chooses the pins, and the balancer the homes. By default a
    guest whose flavor has none of our keys gets the stock driver's XML.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        base.install(patches.SEAMS)
        super().__init__(*args, **kwargs)
        self.cpu_api = power.PowerApi()
        #: The claim seam knows our driver by this.
        self.epyc_allocator = Allocator(hostmap.HostMap(host=None))
        self._epyc_host_cpu = cpu_model.HostCpu()
        #: None on a host whose layout is unknown.
        self.epyc_balancer: balancer.Balancer | None = None
        self.epyc_gaps = fences.Gaps()
        #: The seam for attached devices knows our hosts by this.
        self._host.epyc_device_tuner = devices.DeviceTuner(self)

    @property
    def epyc_host_map(self) -> hostmap.HostMap:
        return self.epyc_allocator.host_map

    def init_host(self, host: str, *args: Any, **kwargs: Any) -> None:
        self.cpu_api.holdings = lambda: holdings.of(
            host, self._host.get_hostname()
        )
        super().init_host(host, *args, **kwargs)
        with base.failing_open('record the cells of guests'):
            starts.record_cells_on_host(host)
        node, layout = self._host.get_hostname(), self.epyc_host_map.host
        dedicated = cpuset.of(hardware.get_cpu_dedicated_set() or ())
        # Nova's _get_vcpu_available asks libvirt, so it can fail.
        shared = cpuset.of(
            hardware.get_vcpu_pin_set() or hardware.get_cpu_shared_set() or ()
        )
        self.epyc_gaps = fences.update(
            host, node, layout, dedicated=dedicated, shared=shared
        )
        if layout:
            owned = self.epyc_gaps.undedicated
            self.epyc_balancer = balancer.Balancer(
                self._host,
                layout,
                shared & layout.cpus & ~owned,
                dedicated | owned,
                conf.CONF.epyc.l3_affinity,
            )
            self.epyc_balancer.take_over(
                lambda: holdings.of_domains(host, node)
            )

    def cleanup_host(self, *args: Any, **kwargs: Any) -> None:
        if self.epyc_balancer:
            self.epyc_balancer.stop()
        super().cleanup_host(*args, **kwargs)

    def spawn(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        starts.apply_cross_cell_claim(context, instance)
        image_meta = starts.bootable_image(instance, image_meta)
        starts.record_image(instance, image_meta)
        return super().spawn(context, instance, image_meta, *args, **kwargs)

    def rescue(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        image_meta = starts.bootable_image(instance, image_meta)
        with starts.keeping_record(instance):
            return super().rescue(
                context, instance, network_info, image_meta, *args, **kwargs
            )

    def _create_guest(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Every start comes here, also one from XML that Nova had put aside.
        create = super()._create_guest
        if not self.epyc_balancer:
            guest = create(context, xml, instance, *args, **kwargs)
        else:
            with self.epyc_balancer.starting(instance, xml) as pinned:
                guest = create(context, pinned, instance, *args, **kwargs)
        # A resume attaches the guest's devices again.
        return devices.tuned_guest(guest, self._host, instance)

    def _live_migration_operation(
        self,
        context: Any,
        instance: Any,
        dest: Any,
        block_migration: Any,
        migrate_data: Any,
        guest: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if convert.spec_of(instance.flavor).io_thread:
            guest = io_thread_moves.DepartingGuest(guest)
        super()._live_migration_operation(
            context,
            instance,
            dest,
            block_migration,
            migrate_data,
            repinning.DepartingGuest(guest),
            *args,
            **kwargs,
        )

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with base.failing_open('move the I/O thread to the fence'):
            host = self.epyc_host_map.host
            if host and convert.spec_of(instance.flavor).io_thread:
                io_thread_moves.pin_on_arrival(
                    self, host, *holdings.of_arrival(instance)
                )
        if self.epyc_balancer:
            self.epyc_balancer.take_over(
                lambda: [holdings.of_arrival(instance)]
            )
        super().post_live_migration_at_destination(
            context, instance, *args, **kwargs
        )

    def _init_host_topology(self, *args: Any, **kwargs: Any) -> None:
        # Only now are all CPUs sure to be online. With cpu_power_management
        # the free ones vanish from the capabilities afterwards.
        super()._init_host_topology(*args, **kwargs)
        try:
            host_map, self._epyc_host_cpu = survey.survey(
                self._host.get_connection(),
                self._host.get_capabilities().host.cpu.arch,
            )
        except errors.TopologyError as error:
            raise exception.InvalidConfiguration(f'[epyc] {error}') from None
        self.epyc_allocator = Allocator(host_map)

    def get_available_resource(
        self, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        resources: dict[str, Any] = super().get_available_resource(
            *args, **kwargs
        )
        resources['stats'] = {
            **(resources.get('stats') or {}),
            hostmap.STATS_KEY: hostmap.encode(self.epyc_host_map),
        }
        return resources

    def update_provider_tree(
        self, provider_tree: Any, nodename: str, *args: Any, **kwargs: Any
    ) -> None:
        super().update_provider_tree(provider_tree, nodename, *args, **kwargs)
        present = traits.of_host(self.epyc_host_map)
        provider_tree.add_traits(nodename, *present)
        provider_tree.remove_traits(nodename, *(traits.ALL - present))

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().resume_state_on_host_boot(context, instance, *args, **kwargs)
        # The guest may have a new shape, which the next live migration reads
        # from vcpu_model. On this path alone Nova does not save it.
        if convert.spec_of(instance.flavor).is_ours:
            with base.failing_open('save the shape of the guest'):
                instance.save()

    def _compare_cpu(
        self,
        guest_cpu: Any,
        host_cpu_str: Any,
        instance: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # QEMU grants some features on AMD that it does not report, so libvirt
        # would call a destination incompatible with a guest that requires
        # them, as those started by earlier releases do.
        if (
            guest_cpu is not None
            and instance is not None
            and self._epyc_host_cpu.vendor == 'AMD'
            and convert.spec_of(instance.flavor).is_ours
        ):
            guest_cpu = guest_cpu.obj_clone()
            guest_cpu.features = [
                each
                for each in guest_cpu.features
                if each.name not in cpu_model.UNREPORTED
            ]
        super()._compare_cpu(
            guest_cpu, host_cpu_str, instance, *args, **kwargs
        )

    def _get_guest_numa_config(
        self,
        instance_numa_topology: Any,
        flavor: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Live migration builds the destination's pins through this too.
        numa = super()._get_guest_numa_config(
            instance_numa_topology, flavor, image_meta, *args, **kwargs
        )
        host = self.epyc_host_map.host
        if (
            host
            and numa.cputune
            and instance_numa_topology.emulator_threads_isolated
            and convert.spec_of(flavor).pins_l3
        ):
            realtime = hardware.get_realtime_cpu_constraint(flavor, image_meta)
            cell = convert.assignment_of(instance_numa_topology).cells[0]
            quiet = emulator.cpus(host, cell, cpuset.of(realtime or ()))
            # In place: where Nova pins an I/O thread, it shares this set.
            numa.cputune.emulatorpin.cpuset &= set(cpuset.members(quiet))
        return numa

    def _get_guest_config(
        self,
        instance: Any,
        network_info: Any,
        image_meta: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # A stable device rescue reads the guest's image from Glance again.
        image_meta = starts.bootable_image(instance, image_meta)
        guest = super()._get_guest_config(
            instance, network_info, image_meta, *args, **kwargs
        )
        if not convert.spec_of(instance.flavor).is_ours:
            return guest
        try:
            encryption.check_expanded(instance.flavor.extra_specs)
            starts.record_cells(instance)
            # Not image_meta: a tenant can change a rescue image or a shelved
            # snapshot after the claim.
            request = convert.request_of(instance.flavor, instance.image_meta)
            if request.spec.sev and not guest.launch_security:
                # Nova quietly leaves it out on a host that has no SEV.
                raise errors.GuestError('needs hw:sev; this host has no SEV')
            if request.spec.uses_driver and guest.cpu:
                arch = self._check_emulation_arch(image_meta)
                guest = self._tuned(guest, instance, request, x86=arch in _X86)
        except errors.GuestError as error:
            raise exception.Invalid(f'The guest {error}') from None
        except errors.FlavorError as error:
            raise exception.Invalid(str(error)) from None
        return guest

    def _tuned(
        self, guest: Any, instance: Any, request: Request, *, x86: bool
    ) -> Any:
        stock = guest_config.read(guest, x86=x86)
        shown = view.tuned(
            stock,
            self.epyc_host_map,
            self._epyc_host_cpu,
            request,
            convert.assignment_of(instance.numa_topology),
        )
        for warning in shown.warnings:
            LOG.warning('%s', warning, instance=instance)
        guest_config.write(guest, stock, shown)
        instance.vcpu_model = self._cpu_config_to_vcpu_model(
            guest.cpu, instance.vcpu_model
        )
        return self._host.epyc_device_tuner.tune_domain(guest, instance, shown)
