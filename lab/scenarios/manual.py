# SPDX-License-Identifier: Apache-2.0
"""The ``openstack`` commands in the manual and the README work as written."""

from collections.abc import Iterator
import contextlib
import re
import shlex

from lab import cloud
from lab import errors
from lab import layout
from lab import machines
from lab import processes

#: A command on a line of its own: bare, after a prompt, or as a printed fix.
_IN_BLOCK = re.compile(r'^ *(?:[$#] |fix: )?(openstack [a-z-].*)', re.M)
#: A command in a sentence. Without a placeholder it is only a command's name.
_IN_TEXT = re.compile(r'`(openstack\s[^`]*\s[A-Z]{3,}\b[^`]*)`')
_UUID = re.compile(r'[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}')
#: The lab has no Watcher.
_NOT_RUN = 'openstack optimize '
#: The ids of the flavors in the example of ``backout check``.
_FLAVOR_IDS = '12', '21'
_HOST = machines.MILAN


def run() -> None:
    """Run each command, with the client's default microversions."""
    commands = sorted(dict.fromkeys(_commands()), key=_turn)
    skipped = [each for each in commands if each.startswith(_NOT_RUN)]
    errors.require(len(commands) > len(skipped), 'the manual has no commands')
    failures = []
    with cloud.workspace() as space, contextlib.ExitStack() as stack:
        flavor = space.flavor('example', 2, cloud.CCX)
        [server] = space.boot(flavor, _HOST)
        stack.enter_context(_restoring_the_cloud())
        for each in _FLAVOR_IDS:
            cloud.openstack(
                *('flavor', 'create', each, f'--id={each}', '--disk=1'),
                *('--vcpus=2', '--property=hw:cpu_policy=dedicated'),
            )
        stand_ins = {
            'SERVER': server,
            'FLAVOR': flavor,
            'KEY': 'hw:l3_pinning',
            'milan-1': _HOST.name,
        }
        for command in commands:
            if command in skipped:
                continue
            words = shlex.split(_UUID.sub('SERVER', command), comments=True)
            try:
                _run([stand_ins.get(word, word) for word in words])
            except errors.LabError as exc:
                failures.append(str(exc))
        cloud.wait_for_state(server, 'active')
    errors.require(not failures, '\n'.join(failures))
    processes.say(
        f'ran {len(commands) - len(skipped)} commands; {len(skipped)} more '
        f'need Watcher'
    )


def _commands() -> Iterator[str]:
    pages = sorted((layout.SOURCE / 'doc/source').rglob('*.rst'))
    for page in (layout.SOURCE / 'README.md', *pages):
        text = page.read_text().replace('\\\n', '')
        for line in (*_IN_BLOCK.findall(text), *_IN_TEXT.findall(text)):
            yield from ' '.join(line.split()).split(' && ')


def _turn(command: str) -> int:
    """Return when to run a command, since pages use what others create."""
    if ' create ' in command:
        return 0
    return 2 if re.search(' delete | --disable ', command) else 1


def _run(words: list[str]) -> None:
    # Not the lab's own client, whose late microversion would hide mistakes.
    if '|' in words:
        pipe = words.index('|')
        printed = processes.run(words[:pipe])
        result = processes.attempt(words[pipe + 1 :], printed)
        # With 1, a command of ours has read its input and found something.
        errors.require(
            result.returncode in (0, 1) and 'Traceback' not in result.stderr,
            f'{shlex.join(words)} failed:\n{result.stderr}',
        )
        return
    processes.run(words)
    if words[1:3] == ['flavor', 'create']:
        _check_properties(words)


def _check_properties(words: list[str]) -> None:
    # The client exits with 0 even if Nova has refused the properties.
    stored = cloud.openstack_json('flavor', 'show', words[3])['properties']
    asked = dict(re.findall(r'--property[ =](\S+?)=(\S+)', ' '.join(words)))
    errors.require_equal(
        f'specs of {words[3]}', {key: stored.get(key) for key in asked}, asked
    )


@contextlib.contextmanager
def _restoring_the_cloud() -> Iterator[None]:
    """Delete the servers and flavors that a block made; enable the host."""

    def listed(kind: str) -> set[str]:
        return {each['ID'] for each in cloud.openstack_json(kind, 'list')}

    before = {kind: listed(kind) for kind in ('server', 'flavor')}
    try:
        yield
    finally:
        cloud.openstack(
            *('compute', 'service', 'set', '--enable'),
            *(_HOST.name, 'nova-compute'),
        )
        for kind, old in before.items():
            if new := listed(kind) - old:
                cloud.openstack(kind, 'delete', *new)
