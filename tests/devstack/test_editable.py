# SPDX-License-Identifier: Apache-2.0
"""The driver loads when Nova and this package are both editable installs.

That is how devstack installs them. Each test makes an environment of real
editable wheels, and borrows the dependencies from the one that runs it.
"""

import importlib.util
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import unittest
import venv
import zipfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
NOVA = pathlib.Path(importlib.util.find_spec('nova').origin).parent

NOVA_PROJECT = """
[project]
name = "nova"
version = "0"
[tool.setuptools]
packages = ["nova"]
"""
BUILD = """
import sys
from setuptools import build_meta
build_meta.build_editable(sys.argv[1], {'editable_mode': sys.argv[2]})
"""
LOAD = """
import inspect
import nova.objects
nova.objects.register_all()
from oslo_utils import importutils
driver = importutils.import_class('nova.virt.epyc.EpycDriver')
print(nova.__file__, inspect.getfile(driver), sep='\\n')
"""


class EditableTest(unittest.TestCase):
    def setUp(self):
        self.root = pathlib.Path(
            self.enterContext(tempfile.TemporaryDirectory())
        )
        venv.create(self.root / 'env', symlinks=True)
        [self.site] = self.root.glob('env/lib/python*/site-packages')
        for entry in pathlib.Path(sysconfig.get_path('purelib')).iterdir():
            # Nova's metadata stays, for its version and its entry points.
            ours = 'nova_epyc' in entry.name or entry.name == 'nova'
            # Through shared byte code, one test could get another's finder.
            private = entry.suffix == '.pth' or entry.name == '__pycache__'
            if not ours and not private:
                (self.site / entry.name).symlink_to(entry)

        self.nova = self.root / 'nova'
        (self.nova / 'nova').mkdir(parents=True)
        for entry in NOVA.iterdir():
            (self.nova / 'nova' / entry.name).symlink_to(entry)
        (self.nova / 'pyproject.toml').write_text(NOVA_PROJECT)

        # A copy, because building writes into the project.
        self.project = self.root / 'nova-epyc'
        for package in ROOT.glob('nova_epyc*/__init__.py'):
            shutil.copytree(package.parent, self.project / package.parent.name)
        for name in ('pyproject.toml', 'setup.py', 'README.md', 'LICENSE'):
            shutil.copy(ROOT / name, self.project)

    def python(self, executable, code, *arguments, cwd):
        result = subprocess.run(
            [executable, '-I', '-c', code, *arguments],
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        self.assertEqual(0, result.returncode, result.stderr)
        return result.stdout

    def install(self, project, mode):
        self.python(sys.executable, BUILD, 'wheels', mode, cwd=project)
        [path] = project.glob('wheels/*.whl')
        with zipfile.ZipFile(path) as wheel:
            names = [n for n in wheel.namelist() if not n.startswith('nova-0')]
            wheel.extractall(self.site, names)

    def check(self, nova_mode):
        self.install(self.nova, nova_mode)
        self.install(self.project, 'lenient')
        printed = self.python(self.root / 'env/bin/python', LOAD, cwd='/')
        self.assertEqual(
            [
                str(self.nova / 'nova/__init__.py'),
                str(self.project / 'nova_epyc/virt/driver.py'),
            ],
            printed.splitlines(),
        )

    def test_nova_found_through_an_import_hook(self):
        self.check('lenient')

    def test_nova_found_through_its_path(self):
        self.check('compat')
