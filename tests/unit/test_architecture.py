# SPDX-License-Identifier: Apache-2.0
import ast
import pathlib
import subprocess
import sys
import tempfile
import unittest

ROOT = pathlib.Path(__file__).resolve().parents[2]
PURE = ('topology', 'allocation', 'guest', 'tuning', 'cloud')


def imports(package):
    paths = list((ROOT / 'nova_epyc' / package).rglob('*.py'))
    assert paths, package
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield path, f'{node.module}.{alias.name}'


class ArchitectureTest(unittest.TestCase):
    def test_the_pure_packages_import_no_nova(self):
        for package in PURE:
            for path, name in imports(package):
                top, _, rest = name.partition('.')
                self.assertNotIn(top, ('nova', 'oslo_config'), path)
                if top == 'nova_epyc':
                    self.assertIn(rest.split('.')[0], (*PURE, 'errors'), path)

    def test_nothing_imports_eventlet(self):
        for path, name in imports('.'):
            self.assertFalse(name.startswith('eventlet'), path)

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
