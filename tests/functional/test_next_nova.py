# SPDX-License-Identifier: Apache-2.0
"""A Nova in which all that we wrap or override has one more parameter."""

import functools
import inspect
import pkgutil

import nova_epyc.api.patches
from nova_epyc.scheduler import filters
from nova_epyc.scheduler import weights
import nova_epyc.scheduler.patches
from nova_epyc.virt import driver
from nova_epyc.virt import power
import nova_epyc.virt.patches
from tests.functional import base
from tests.functional import test_images

SEAMS = (
    *nova_epyc.api.patches.SEAMS,
    *nova_epyc.scheduler.patches.SEAMS,
    *nova_epyc.virt.patches.SEAMS,
)
SUBCLASSES = (
    driver.EpycDriver,
    power.PowerApi,
    filters.EpycTopologyFilter,
    weights.EpycWeigher,
)


class NextNovaTest(test_images.TestCase):
    def _setup_services(self):
        self.expected, self.arrived = set(), set()
        for seam in SEAMS:
            seam.install()
        for point in {p for seam in SEAMS for p in seam.points if p.wrapper}:
            self.grow_wrapped(point.path)
        for ours in SUBCLASSES:
            for name, method in list(vars(ours).items()):
                if inspect.isfunction(method) and hasattr(ours.__base__, name):
                    self.grow_overridden(ours, name)
        super()._setup_services()

    def grow_wrapped(self, path):
        module, _, dotted = path.partition(':')
        parents, _, name = dotted.rpartition('.')
        owner = pkgutil.resolve_name(f'{module}:{parents}')
        wrapped = getattr(owner, name)
        cell = wrapped.__closure__[
            wrapped.__code__.co_freevars.index('original')
        ]
        self.addCleanup(setattr, cell, 'cell_contents', cell.cell_contents)
        cell.cell_contents = self.taking(cell.cell_contents, required=True)
        self.give(owner, name, path)
        self.expected.add(path)

    def grow_overridden(self, ours, name):
        label = f'{ours.__name__}.{name}'
        if f'super().{name}' in inspect.getsource(getattr(ours, name)):
            self.expected.add(label)
            novas = getattr(ours.__base__, name)
            self.patch(ours.__base__, name, self.taking(novas, required=False))
        self.give(ours, name, label)

    def taking(self, function, required):
        """Return Nova's function, with the new parameter."""

        @functools.wraps(function)
        def grown(*args, **kwargs):
            if required or 'grown' in kwargs:
                self.arrived.add(kwargs.pop('grown'))
            return function(*args, **kwargs)

        return grown

    def give(self, owner, name, label):
        """Make every caller pass the new argument."""
        stored = inspect.getattr_static(owner, name)
        function = getattr(owner, name)

        @functools.wraps(function)
        def giving(*args, **kwargs):
            self.arrived.add(kwargs.pop('grown', None))
            return function(*args, **kwargs, grown=label)

        self.addCleanup(setattr, owner, name, stored)
        static = isinstance(stored, staticmethod)
        setattr(owner, name, staticmethod(giving) if static else giving)

    def test_every_new_argument_reaches_nova(self):
        for name in 'ab':
            self.add_host(name, base.rome())
        ours = self.flavor(4, base.l3('ccx'))
        plain = self.flavor(2, base.PINNED)
        server, _ = self.boot_many(ours, 2)
        self.active(plain)
        self.active(self.flavor(1, {}))
        self.rescue(server)
        self.act(server, 'unrescue')
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.resize(server, plain)
        server = self.finish_resize(server, 'confirmResize')
        self.api.api_delete(f'/flavors/{ours}/os-extra_specs/hw:l3_pinning')

        host = self.computes[base.host_of(server)]
        host.driver.resume_state_on_host_boot(
            self.ctxt, self.instance(server), [], []
        )
        host.driver.cleanup_host(host=host.host)
        self.assert_promises_through_audit()
        self.assertEqual(set(), self.expected - self.arrived)
