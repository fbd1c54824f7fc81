# SPDX-License-Identifier: Apache-2.0
"""What Nova's test fixtures lack to run a whole cloud on many threads."""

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

# Each loops over, or changes, a fake libvirt's dictionaries of domains.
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
    # Nova 31 has eventlet alone, and no way to ask.
    return not getattr(monkey_patch, 'is_patched', lambda: True)()


def prepare(case: Any) -> None:
    """Set a test case up."""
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
    """Each SQLite database has one connection, which all threads share.

    One thread's commit would otherwise keep what another then rolls back.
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
        # It has threads for its API and scheduler alone. Its compute, which
        # here shares their process, deep-copies a lock.
        copyreg.pickle(_thread.LockType, lambda _: (threading.Lock, ()))
