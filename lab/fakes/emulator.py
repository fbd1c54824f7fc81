# SPDX-License-Identifier: Apache-2.0
"""A wrapper around QEMU that lets an emulated guest keep ``topoext``.

Linux reads AMD's cache and thread layout only with that feature. KVM passes
it on; TCG drops it, although it fills in the CPUID leaves. The wrapper forces
QEMU to keep the features asked for, and turns off the others that TCG lacks.
It adds no feature and leaves the topology alone.
"""

import pathlib
import re

from lab import machines
from lab import processes

_QEMU = '/usr/bin/qemu-system-x86_64'
_SCRIPT = """\
#!/bin/bash
arguments=()
for argument; do
    if [[ $previous == -cpu && $argument == {model}* ]]; then
        argument+={properties}
    fi
    arguments+=("$argument")
    previous=$argument
done
exec {qemu} "${{arguments[@]}}"
"""


def install(directory: pathlib.Path) -> None:
    """Write the wrapper where libvirtd's PATH will find it."""
    model = machines.GUEST_CPU_MODEL
    warnings = processes.attempt(
        [
            *(_QEMU, '-accel', 'tcg', '-cpu', model, '-S', '-nodefaults'),
            *('-display', 'none', '-monitor', 'stdio'),
        ],
        stdin='quit\n',
    ).stderr
    lacking = set(re.findall(r'feature: \S+\.([\w-]+) \[bit', warnings))
    properties = ',x-force-features=on' + ''.join(
        f',{feature}=off' for feature in sorted(lacking - {'topoext'})
    )
    wrapper = directory / pathlib.Path(_QEMU).name
    wrapper.write_text(
        _SCRIPT.format(model=model, properties=properties, qemu=_QEMU)
    )
    wrapper.chmod(0o755)
