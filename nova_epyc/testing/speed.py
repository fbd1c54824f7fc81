# SPDX-License-Identifier: Apache-2.0
"""Stops Nova's libraries from repeating work in a simulated cloud.

Each patch gives the same answers as the code that it replaces, and none
changes Nova's or Placement's own logic.
"""

import gc
from typing import Any

import jsonschema
from oslo_versionedobjects import base as ovo
from sqlalchemy import orm
from sqlalchemy import pool
from sqlalchemy.sql import elements

# Nova makes objects so fast that the default spends long collecting them.
gc.set_threshold(50_000)

_STATEMENTS: dict[Any, Any] = {}
_DIALECTS: dict[type, Any] = {}
_compile = elements.ClauseElement._compile_w_cache
_slow_is_set = ovo.VersionedObject.obj_attr_is_set


def keep_warm(case: Any) -> None:
    """Keep compiled SQL and open connections, as a running service does.

    Call this before the test case makes its databases.
    """
    case.patch(elements.ClauseElement, '_compile_w_cache', _compile_once)
    case.patch(pool, 'NullPool', _OpenConnections)
    _ignore_old_objects()


def take_shortcuts(case: Any) -> None:
    """Make Nova quicker than it is in production, for one test case."""
    # Both load the same rows, but the first builds a new query every time.
    case.patch(orm, 'subqueryload', orm.selectinload)
    case.patch(jsonschema, 'validate', _validate)
    case.patch(ovo.VersionedObject, 'obj_attr_is_set', _is_set)


def _compile_once(
    statement: Any, dialect: Any, *, compiled_cache: Any, **kwargs: Any
) -> Any:
    """Compile an SQL statement, with one cache for all databases and tests."""
    # The dialect is part of the cache's key, and each engine has its own.
    dialect = _DIALECTS.setdefault(type(dialect), dialect)
    cache = None if compiled_cache is None else _STATEMENTS
    return _compile(statement, dialect, compiled_cache=cache, **kwargs)


class _OpenConnections(pool.QueuePool):
    """A pool of any size, for the SQLite files that native threads use.

    oslo.db opens the file for each transaction, and SQLite then parses the
    whole schema again.
    """

    def __init__(self, creator: Any, **kwargs: Any) -> None:
        super().__init__(creator, **{**kwargs, 'max_overflow': -1})


def _validate(instance: Any, schema: Any, **kwargs: Any) -> None:
    """Validate a request to Placement, without validating the schema too."""
    validator = jsonschema.validators.validator_for(schema)(schema, **kwargs)
    if error := jsonschema.exceptions.best_match(
        validator.iter_errors(instance)
    ):
        raise error


def _is_set(nova_object: Any, name: str) -> bool:
    """Tell whether a field is set, without building the list of all fields."""
    if name in nova_object.fields:
        return hasattr(nova_object, '_obj_' + name)
    return bool(_slow_is_set(nova_object, name))


def _ignore_old_objects() -> None:
    """Keep the garbage collector away from all that the imports created."""
    if not gc.get_freeze_count():
        gc.freeze()
