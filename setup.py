# SPDX-License-Identifier: Apache-2.0
"""Ships the ``.pth`` file that makes ``nova.virt.epyc`` importable."""

import pathlib

import setuptools
from setuptools.command import build_py

HOOK = 'import nova_epyc.seams.loader; nova_epyc.seams.loader.install()\n'


class BuildWithHook(build_py.build_py):
    def run(self) -> None:
        super().run()
        # An editable build throws build_lib away and packs install_lib.
        target = pathlib.Path(
            self.get_finalized_command('install').install_lib
            if self.editable_mode
            else self.build_lib
        )
        target.mkdir(parents=True, exist_ok=True)
        (target / 'nova_epyc.pth').write_text(HOOK)


setuptools.setup(cmdclass={'build_py': BuildWithHook})
