# SPDX-License-Identifier: Apache-2.0
"""The namespaces that hold the whole lab.

The sandbox has its own network (only loopback), mounts and process ids. When
its first process dies the kernel kills every other one, QEMUs included, and
drops the mounts, so stopping the lab cannot miss anything.
"""

import json
import os
import pathlib
import shutil
import subprocess

import psutil

from lab import errors
from lab import layout
from lab import processes

_INSIDE = 'NOVA_EPYC_LAB_INSIDE'
_NAMESPACES = ('--mount', '--net', '--pid', '--uts', '--ipc')


def is_inside() -> bool:
    """Tell whether this process runs in the sandbox."""
    return _INSIDE in os.environ


def find() -> psutil.Process | None:
    """Return the first process of the sandbox, if the lab is up."""
    try:
        record = json.loads(layout.SANDBOX_RECORD.read_text())
        init = psutil.Process(record['pid'])
        if init.status() == psutil.STATUS_ZOMBIE:
            return None
        # The id may have been given to another process since.
        return init if _identity(init.pid) == record['identity'] else None
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        return None


def _identity(pid: int) -> list[str]:
    """Return the boot and the clock tick in which a process started."""
    boot = pathlib.Path('/proc/sys/kernel/random/boot_id').read_text()
    stat = pathlib.Path(f'/proc/{pid}/stat').read_text()
    return [boot, stat.rpartition(')')[2].split()[19]]


def create(*, outlive_caller: bool) -> None:
    """Make an empty sandbox.

    :param outlive_caller: if false, the sandbox dies with this process, even
        if that is killed outright.
    """
    errors.require(find() is None, 'the lab is already up')
    shutil.rmtree(layout.LOGS, ignore_errors=True)
    layout.LOGS.mkdir(parents=True)
    die_with_caller = (
        [] if outlive_caller else ['setpriv', '--pdeathsig', 'KILL']
    )
    unshare = ['unshare', *_NAMESPACES, '--mount-proc', '--kill-child']
    # A first process that ignores SIGCHLD has the kernel reap its orphans.
    init = ['env', '--ignore-signal=CHLD', 'sleep', 'infinity']
    log = layout.LOGS / 'sandbox.log'
    with log.open('wb') as output:
        holder = psutil.Popen(
            [*die_with_caller, *unshare, *init],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            cwd='/',
        )

    def first_process() -> int | None:
        errors.require(
            holder.poll() is None, f'cannot make namespaces: {log.read_text()}'
        )
        ready = (c.pid for c in holder.children() if c.name() == 'sleep')
        return next(ready, None)

    try:
        pid = processes.wait_for('the sandbox', first_process)
        record = {'pid': pid, 'identity': _identity(pid)}
        layout.SANDBOX_RECORD.write_text(json.dumps(record))
    except BaseException:
        if holder.poll() is None:
            holder.kill()
        raise


def destroy() -> None:
    """Kill everything in the sandbox, and wait until it has gone."""
    if init := find():
        init.kill()
        processes.wait_for('the lab to stop', lambda: find() is None)
    # Reap unshare and nsenter, if this process started them.
    psutil.wait_procs(psutil.Process().children(), timeout=10)
    layout.SANDBOX_RECORD.unlink(missing_ok=True)


def call(command: processes.Command) -> int:
    """Run a command in the sandbox as the cloud's admin; return its status."""
    init = find()
    if init is None:
        raise errors.LabError('the lab is not up')
    # nsenter --wd would open the directory outside the mount namespace.
    enter = ['nsenter', f'--target={init.pid}', *_NAMESPACES]
    chdir = ['env', f'--chdir={os.getcwd()}']
    return subprocess.call([*enter, *chdir, *command], env=_environment())


def _environment() -> dict[str, str]:
    """Return a clean environment, free of the caller's clouds and proxies."""
    passed_on = {k: v for k, v in os.environ.items() if k == layout.XML_DIR}
    return passed_on | {
        _INSIDE: '1',
        'NOVA_EPYC_LAB_DIR': str(layout.ROOT),
        'NOVA_EPYC_LAB_STACK': layout.STACK.name,
        'PATH': f'{layout.RUN}/bin:{layout.VENV}/bin:'
        '/usr/sbin:/usr/bin:/sbin:/bin',
        'HOME': str(layout.RUN),
        'LANG': 'C.UTF-8',
        'TERM': os.environ.get('TERM', 'dumb'),
        'OS_AUTH_URL': layout.endpoint('identity'),
        'OS_USERNAME': 'admin',
        'OS_PASSWORD': layout.PASSWORD,
        'OS_PROJECT_NAME': 'admin',
        'OS_USER_DOMAIN_ID': 'default',
        'OS_PROJECT_DOMAIN_ID': 'default',
        'OS_REGION_NAME': layout.REGION,
        'OS_API_TIMEOUT': str(processes.TIMEOUT),
    }


def set_up() -> None:
    """Give the sandbox its own /run, /etc and host name, from inside it."""
    errors.require(is_inside(), 'refusing to mount outside the sandbox')
    processes.run(['ip', 'link', 'set', 'lo', 'up'])
    processes.run(['hostname', 'controller'])
    # A new sysfs lists this namespace's interfaces, not the machine's.
    processes.run(['mount', '-t', 'sysfs', 'lab', '/sys'])
    # This also hides the machine's own libvirtd, D-Bus and systemd.
    processes.run(['mount', '-t', 'tmpfs', '-o', 'mode=755', 'lab', '/run'])
    for name in ('bin', 'etc-upper', 'etc-work', 'instances'):
        (layout.RUN / name).mkdir(parents=True)
    pathlib.Path('/run/lock').mkdir()
    # Every tool then finds its configuration where it does in production,
    # and the machine's /etc does not change.
    overlay = (
        f'lowerdir=/etc,upperdir={layout.RUN}/etc-upper,'
        f'workdir={layout.RUN}/etc-work'
    )
    processes.run(['mount', '-t', 'overlay', '-o', overlay, 'lab', '/etc'])
    pathlib.Path('/etc/hosts').write_text('127.0.0.1 localhost controller\n')
    if (layout.STACK / 'usr').exists():
        _mount_stack()


def _mount_stack() -> None:
    """Put the stack's libvirt and QEMU in place of the machine's."""
    overlay = f'lowerdir={layout.STACK}/usr:/usr'
    processes.run(['mount', '-t', 'overlay', '-o', overlay, 'lab', '/usr'])
    # These hold modules, and one from another release would fail to load.
    for name in ('libvirt', 'qemu'):
        modules = f'usr/lib/x86_64-linux-gnu/{name}'
        processes.run(
            ['mount', '--bind', layout.STACK / modules, f'/{modules}']
        )
