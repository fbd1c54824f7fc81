# SPDX-License-Identifier: Apache-2.0
"""In nova-api: refuses to store a typo, and stores Nova's keys for hw:sev.

Both hold at any microversion. Nova runs its validators only from 2.86, and
``openstack flavor set`` asks for 2.61.
"""

from collections.abc import Callable, Mapping
from typing import Any

from nova import exception
from nova.api.openstack import common
import webob.exc  # type: ignore[import-untyped]

from nova_epyc import errors
from nova_epyc.core.flavor import sev_keys
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor import vocabulary
from nova_epyc.seams import base
from nova_epyc.seams import encryption


def check(specs: Mapping[str, Any]) -> None:
    """Raise ValidationError, a 400, for a bad key or value of nova-epyc."""
    try:
        spelling.check(specs)
        if sev := vocabulary.SEV.get(specs):
            encryption.check_supported(sev)
    except errors.FlavorError as error:
        raise exception.ValidationError(
            f'Validation failed; {error}.'
        ) from None


def _before_set(
    original: Callable[..., None],
    controller: Any,
    req: Any,
    specs: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Check the keys of a POST or a PUT, and store those that hw:sev needs."""
    # These are the request's keys alone, so that a flavor which already has
    # a typo can still be edited. Ours go first: Nova suggests nothing.
    check(specs)
    original(controller, req, specs, *args, **kwargs)

    # Nova is about to refuse a PUT whose URL names another key than its body.
    if 'id' in req.urlvars and req.urlvars['id'] not in specs:
        return
    # Nova reads the flavor after this, so hw:sev is never stored alone.
    if any(key in specs for key in (vocabulary.SEV.name, *sev_keys.MANAGED)):
        flavor = _flavor(req)
        _store(flavor, sev_keys.before_set(flavor.extra_specs, specs))


def _delete(
    original: Callable[..., Any],
    controller: Any,
    req: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Unset a key, and with hw:sev the keys that were added for it."""
    key = req.urlvars['id']
    try:
        response = original(controller, req, *args, **kwargs)
    except webob.exc.HTTPNotFound:
        # Ansible, Terraform and `flavor set --no-property` delete each key
        # that they saw, though it may just have gone with hw:sev.
        if key not in sev_keys.MANAGED:
            raise
        # A missing flavor is still a 404.
        _flavor(req)
        return None
    if key == vocabulary.SEV.name:
        flavor = _flavor(req)
        _store(flavor, sev_keys.after_unset(flavor.extra_specs))
    return response


def _flavor(req: Any) -> Any:
    """Return the flavor that a request's URL names, or raise a 404."""
    context = req.environ['nova.context']
    return common.get_flavor(context, req.urlvars['flavor_id'])


def _store(flavor: Any, specs: Mapping[str, str]) -> None:
    # Every save sends a notification, even one that changes nothing.
    if specs != flavor.extra_specs:
        flavor.extra_specs = specs
        flavor.save()


_CONTROLLER = (
    'nova.api.openstack.compute.flavors_extraspecs:FlavorExtraSpecsController'
)
SEAM = base.Seam(
    'extra specs',
    (
        base.Point(
            'nova.api.openstack.common:get_flavor', 'context flavor_id'
        ),
        base.Point(
            f'{_CONTROLLER}._check_extra_specs_value',
            'self req specs',
            _before_set,
        ),
        base.Point(f'{_CONTROLLER}.delete', 'self req flavor_id id', _delete),
    ),
)
