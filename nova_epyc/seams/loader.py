# SPDX-License-Identifier: Apache-2.0
"""Makes ``compute_driver = epyc.EpycDriver`` importable.

Nova loads its driver from ``nova.virt.<compute_driver>`` and has no entry
point for one. Files of ours under ``nova/`` would be missed by an editable
Nova, so ``nova_epyc.pth`` registers a finder instead. That runs in every
Python process of the environment, hence the deferred imports.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

MODULE = 'nova.virt.epyc'


class DriverFinder:
    """A meta-path finder and loader for one module."""

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> 'ModuleSpec | None':
        if fullname != MODULE:
            return None
        from importlib import machinery

        return machinery.ModuleSpec(fullname, self)  # type: ignore[arg-type]

    def create_module(self, spec: 'ModuleSpec') -> None:
        return None

    def exec_module(self, module: 'ModuleType') -> None:
        from nova_epyc.virt.driver import EpycDriver

        vars(module)['EpycDriver'] = EpycDriver


def install() -> None:
    if not any(isinstance(each, DriverFinder) for each in sys.meta_path):
        sys.meta_path.append(DriverFinder())
