# SPDX-License-Identifier: Apache-2.0
import ast
import pathlib
import subprocess
import sys
import tempfile
import unittest

ROOT = pathlib.Path(__file__).resolve().parents[2]
#: A package imports only from the rows above its own.
LAYERS = (
    ('errors',),
    ('core.words',),
    ('core.topology',),
    ('core.flavor',),
    ('core.guest',),
    ('core.allocation', 'core.homes'),
    ('core.stock',),
    ('core.ledger',),
    ('core.counting',),
    ('conf', 'metadefs'),
    ('seams',),
    ('api', 'scheduler', 'virt'),
    ('validators',),
    ('toolkit.escaping',),
    ('toolkit.picture', 'toolkit.progress'),
    ('toolkit.readers',),
    ('toolkit.cloud',),
    ('toolkit.cloud.collect',),
    ('toolkit.catalogue',),
    ('toolkit.moving',),
    ('toolkit.advice',),
    ('toolkit.simulation',),
    ('toolkit.assessment',),
    ('toolkit.probe',),
    ('toolkit.measure',),
    ('testing',),
    ('cmd',),
)
RANK = {name: rank for rank, row in enumerate(LAYERS) for name in row}
#: All that ``core`` may import from elsewhere. None of it does I/O.
PURE = """
base64 bisect collections dataclasses difflib enum functools heapq itertools
json lxml math operator re types typing zlib
""".split()  # noqa: SIM905
MODULES = {
    '.'.join(path.relative_to(ROOT / 'nova_epyc').with_suffix('').parts): tree
    for path in (ROOT / 'nova_epyc').rglob('*.py')
    if len((tree := ast.parse(path.read_text())).body) > 1
}
SERVICES = """
import sys
from nova import objects
objects.register_all()
import nova.api.openstack.compute.routes
from nova.virt.epyc import EpycDriver
from nova_epyc.scheduler import filters, weights
filters.EpycTopologyFilter(), weights.EpycWeigher()
print(*sys.modules)
"""


def imports():
    """Each module of ours, a name that it imports, and that name's alias."""
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = getattr(node, 'module', None)
                for each in node.names:
                    name = f'{parent}.{each.name}' if parent else each.name
                    yield module, name, each.asname


def layer(name):
    name = name.removeprefix('nova_epyc.')
    return max((n for n in RANK if f'{name}.'.startswith(f'{n}.')), key=len)


class ArchitectureTest(unittest.TestCase):
    def test_imports_go_only_up_the_layers(self):
        wrong = {
            (module, name)
            for module, name, _ in imports()
            if name.startswith('nova_epyc.')
            and layer(name) != layer(module)
            and RANK[layer(name)] >= RANK[layer(module)]
        }
        # Nova asks for the driver by name, long after this module loads.
        self.assertEqual(
            {('seams.loader', 'nova_epyc.virt.driver.EpycDriver')}, wrong
        )

    def test_the_core_needs_no_nova_and_does_no_io(self):
        for module, name, _ in imports():
            if module.startswith('core.'):
                top = name.partition('.')[0]
                self.assertIn(top, {*PURE, 'nova_epyc'}, module)
                self.assertNotRegex(
                    ast.unparse(MODULES[module]), r'\b(open|print)\(', module
                )

    def test_a_service_loads_none_of_the_operators_code(self):
        loaded = subprocess.check_output(
            [sys.executable, '-Wignore', '-c', SERVICES], text=True
        ).split()
        packages = {n.split('.')[1] for n in loaded if 'nova_epyc.' in n}
        self.assertLess({'api', 'scheduler', 'virt'}, packages)
        self.assertEqual(set(), packages & {'toolkit', 'cmd', 'testing'})

    def test_every_cache_has_an_owner(self):
        for module, tree in MODULES.items():
            for node in tree.body:
                outside = getattr(node, 'decorator_list', [node])
                for text in map(ast.unparse, outside):
                    self.assertNotRegex(
                        text, r'functools\.(lru_)?cache', module
                    )

    def test_no_module_of_ours_needs_an_alias(self):
        for module, name, alias in imports():
            self.assertFalse(alias and 'nova_epyc' in name, (module, name))

    def test_nothing_imports_eventlet(self):
        for module, name, _ in imports():
            self.assertFalse(name.startswith('eventlet'), module)

    def test_python_start_up_loads_only_the_finder(self):
        code = (
            'import sys; print(*sorted(m for m in sys.modules if "nova" in m))'
        )
        loaded = subprocess.check_output(
            [sys.executable, '-c', code], text=True
        )
        self.assertEqual(
            ['nova_epyc', 'nova_epyc.seams', 'nova_epyc.seams.loader'],
            [name for name in loaded.split() if not name.startswith('__edit')],
        )

    def test_the_sample_config_is_current(self):
        with tempfile.NamedTemporaryFile('r') as fresh:
            subprocess.check_call(
                [
                    pathlib.Path(sys.executable).parent
                    / 'oslo-config-generator',
                    f'--config-file={ROOT}/etc/config-generator.conf',
                    f'--output-file={fresh.name}',
                ]
            )
            self.assertEqual(
                fresh.read(),
                (ROOT / 'etc/nova-epyc.conf.sample').read_text(),
                'run tox -e genconfig',
            )
