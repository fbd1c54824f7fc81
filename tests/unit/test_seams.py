# SPDX-License-Identifier: Apache-2.0
import ast
import inspect
import io
import json
import pathlib
import pkgutil
import re
import unittest
from unittest import mock

from nova import objects
from nova.compute import claims
from nova.scheduler import request_filter

from nova_epyc import errors
import nova_epyc.api.patches
from nova_epyc.cmd import main
import nova_epyc.scheduler.patches
from nova_epyc.seams import base
import nova_epyc.virt.patches

objects.register_all()

PACKAGE = pathlib.Path(nova_epyc.__file__).parent
SERVICES = {
    'api': nova_epyc.api.patches.SEAMS,
    'scheduler': nova_epyc.scheduler.patches.SEAMS,
    'virt': nova_epyc.virt.patches.SEAMS,
}
NOT_NOVAS = ('__init__', '__new__', '_asdict', '_replace')


def points(service):
    return [point for seam in SERVICES[service] for point in seam.points]


def private_calls(service):
    """Yield the private methods that a service calls and does not define."""
    for path in (PACKAGE / service).rglob('*.py'):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Call(ast.Attribute(_, name)) if name[0] == '_':
                    own = f'def {name}(' in text or f'self.{name} = ' in text
                    if not (own or name in NOT_NOVAS):
                        yield name


def changed_claim():
    def other(self, node, limits, extra):
        raise AssertionError('never called')

    return mock.patch.object(claims.Claim, '_test_numa_topology', other)


class SeamTest(unittest.TestCase):
    def upgrade_check(self):
        out = io.StringIO()
        status = main.Shell(out, io.StringIO()).run(
            ['upgrade', 'check', '--json']
        )
        checks = json.loads(out.getvalue())['checks']
        return status, {
            c['check']: c['details'] for c in checks if c['result']
        }

    def test_installing_twice_is_harmless(self):
        def installed():
            base.install(nova_epyc.virt.patches.SEAMS)
            base.install(nova_epyc.scheduler.patches.SEAMS)
            return (
                claims.Claim._test_numa_topology,
                list(request_filter.ALL_REQUEST_FILTERS),
            )

        self.assertEqual(installed(), installed())

    def test_a_changed_nova_stops_the_service(self):
        from nova.virt.epyc import EpycDriver

        with changed_claim(), self.assertRaises(errors.SeamError) as caught:
            EpycDriver(None)
        self.assertIn(f'Nova {base.nova_version()}', str(caught.exception))
        self.assertIn('(self, node, limits, extra)', str(caught.exception))

    def test_a_missing_name(self):
        seam = base.Seam('test', (base.Point('nova.compute.claims:Gone'),))
        with self.assertRaisesRegex(errors.SeamError, 'Gone is missing'):
            seam.install()

    def test_every_private_method_of_nova_is_checked_at_start_up(self):
        for service in SERVICES:
            self.assertEqual(
                [], [f for p in points(service) if (f := p.fault())]
            )
            checked = {re.split('[.:]', p.path)[-1] for p in points(service)}
            self.assertEqual(set(), set(private_calls(service)) - checked)

    def test_each_signature_grows_in_turn(self):
        """The check passes only where the new argument will be passed on."""
        new = inspect.Parameter('grown', inspect.Parameter.KEYWORD_ONLY)
        for point in {p for service in SERVICES for p in points(service)}:
            old = inspect.signature(pkgutil.resolve_name(point.path))
            kept = [
                p for p in old.parameters.values() if p.kind != p.VAR_KEYWORD
            ]
            grown = old.replace(parameters=[*kept, new])
            function = mock.Mock(__signature__=grown)
            with mock.patch('pkgutil.resolve_name', return_value=function):
                fault = point.fault()
            if point.wrapper or point.receives:
                self.assertIsNone(fault)
            else:
                self.assertIn("argument: 'grown'", fault)
            if point.wrapper:
                known = point.parameters.split() or ['self', 'first']
                inspect.signature(point.wrapper).bind(
                    'original', *known, 'positional', grown=True
                )

    def test_upgrade_check(self):
        self.assertEqual((0, {}), self.upgrade_check())
        with changed_claim():
            status, faults = self.upgrade_check()
        self.assertEqual((2, ['nova-compute seams']), (status, list(faults)))
        with mock.patch('importlib.metadata.version', return_value='99.0.0'):
            status, faults = self.upgrade_check()
        self.assertEqual((1, ['Nova release']), (status, list(faults)))
