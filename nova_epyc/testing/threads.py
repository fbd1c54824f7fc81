# SPDX-License-Identifier: Apache-2.0
"""Makes Nova's test fixtures safe for a whole cloud on many threads."""

import _thread
from collections.abc import Iterator
import contextlib
import copyreg
from importlib import metadata
import threading
from typing import Any

import fixtures
from nova import monkey_patch
import nova.context
from nova.db.main import api as main_db
from nova.tests.fixtures import libvirt as fakelibvirt
from oslo_db.sqlalchemy import enginefacade

from nova_epyc.testing import hypervisor

# The methods that loop over, or change, a fake libvirt's tables of domains.
_DOMAIN_METHODS = (
    (fakelibvirt.Connection, '_mark_not_running'),
    (fakelibvirt.Connection, '_mark_running'),
    (fakelibvirt.Connection, '_undefine'),
    (fakelibvirt.Connection, 'defineXML'),
    (fakelibvirt.Connection, 'listAllDomains'),
    (fakelibvirt.Connection, 'lookupByUUIDString'),
    (hypervisor.Hypervisor, 'defineXML'),
)


def native() -> bool:
    """Tell whether this process runs on native threads, not on eventlet."""
    # Nova 31 has eventlet alone, and no way to ask.
    return not getattr(monkey_patch, 'is_patched', lambda: True)()


def prepare(case: Any) -> None:
    """Let a test case's services use its databases and libvirt at once."""
    _separate_cells(case)
    _separate_transactions(case)
    if native():
        _prepare_native(case)


def _separate_cells(case: Any) -> None:
    """Choose a cell's database by the context alone, as a real service does.

    Nova's fixture remembers the last cell that any thread chose, under a lock
    that would deadlock with the one for transactions.
    """
    cells = nova.context.target_cell.__self__

    def database(context: Any) -> Any:
        chosen = getattr(context, 'db_connection', None)
        return chosen or cells._default_ctxt_mgr

    case.patch(nova.context, 'target_cell', cells._real_target_cell)
    case.patch(main_db, 'get_context_manager', database)


def _separate_transactions(case: Any) -> None:
    """Let only one database transaction run at a time.

    Threads share the one connection of an in-memory SQLite database, so one
    thread's commit would keep what another then rolls back.
    """
    lock = threading.RLock()
    manager = enginefacade._TransactionContextManager
    scope = manager._transaction_scope

    @contextlib.contextmanager
    def one_at_a_time(self: Any, context: Any) -> Iterator[Any]:
        with lock, scope(self, context) as session:
            yield session

    case.patch(manager, '_transaction_scope', one_at_a_time)


def _prepare_native(case: Any) -> None:
    for name, value in {
        # Nova's base class has each idle thread wake 100 times a second.
        'futurist._thread.ThreadWorker.MAX_IDLE_FOR': 0.1,
        # Before Nova 34 this looks for the test among green threads.
        'nova.tests.fixtures.notifications.FakeVersionedNotifier.'
        '_get_sender_test_case_id': staticmethod(lambda: case.id()),
    }.items():
        case.useFixture(fixtures.MonkeyPatch(name, value))

    libvirt_lock = threading.RLock()

    @contextlib.contextmanager
    def in_turn() -> Iterator[None]:
        with libvirt_lock:
            yield

    for owner, name in _DOMAIN_METHODS:
        case.patch(owner, name, in_turn()(getattr(owner, name)))

    if metadata.version('nova').startswith('32.'):
        # Nova 32 supports threads only in its API and scheduler. Its compute,
        # which here shares their process, deep-copies a lock.
        copyreg.pickle(_thread.LockType, lambda _: (threading.Lock, ()))
