# SPDX-License-Identifier: Apache-2.0
"""In nova-api: expands ``hw:sev``, and makes a contradiction a 400."""

from collections.abc import Callable
import contextvars
from typing import Any

from nova import exception
from nova import objects
from oslo_log import log as logging

from nova_epyc import errors
from nova_epyc.api import extra_specs
from nova_epyc.core.flavor import our_keys
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.seams import encryption

LOG = logging.getLogger(__name__)

Original = Callable[..., Any]

# A resize looks its flavor up by itself. The flavor API uses the same
# function, and must go on showing what is stored.
_resizing = contextvars.ContextVar('resizing', default=False)


def _check(flavor: Any, image: Any) -> None:
    try:
        if our_keys.parse(convert.extra_specs(flavor)).uses_driver:
            convert.request_of(
                flavor, objects.ImageMeta.from_dict(image or {})
            )
    except errors.FlavorError as error:
        raise exception.InvalidRequest(str(error)) from None


def _checked_and_expanded(flavor: Any) -> Any:
    """Return the flavor to store with a new or resized server.

    A key of ours that cannot be honoured is refused: it may ask for isolation
    or encryption. An unknown key asks us for nothing, and stock Nova boots it.
    """
    faults = '; '.join(our_keys.faults(flavor.extra_specs))
    try:
        adopted = encryption.expanded(flavor)
    except errors.FlavorError as error:
        raise exception.InvalidRequest(faults or str(error)) from None
    if faults:
        LOG.warning('Ignoring a key of flavor %s: %s', flavor.name, faults)
    return adopted


def _create(
    original: Original,
    api: Any,
    context: Any,
    flavor: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return original(
        api, context, _checked_and_expanded(flavor), *args, **kwargs
    )


def _base_options(
    original: Original,
    api: Any,
    context: Any,
    flavor: Any,
    boot_meta: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Nova skips _validate for a boot volume without image metadata.
    options = original(api, context, flavor, boot_meta, *args, **kwargs)
    _check(flavor, boot_meta)
    return options


def _validate(
    original: Original, image: Any, flavor: Any, *args: Any, **kwargs: Any
) -> None:
    original(image, flavor, *args, **kwargs)
    _check(flavor, image)


def _resize(original: Original, *args: Any, **kwargs: Any) -> Any:
    token = _resizing.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _resizing.reset(token)


def _get_flavor(original: Original, *args: Any, **kwargs: Any) -> Any:
    flavor = original(*args, **kwargs)
    return _checked_and_expanded(flavor) if _resizing.get() else flavor


def _router(original: Original, *args: Any, **kwargs: Any) -> None:
    extra_specs.SEAM.install()
    original(*args, **kwargs)


#: Nova loads us while it is still importing the controller of extra specs.
#: That is checked and wrapped later in start-up, when the API is put together.
SEAM = base.Seam(
    'API',
    (
        *convert.SEAM.points,
        base.Point(
            'nova.api.validation.extra_specs.base:ExtraSpecValidator',
            'name description value',
        ),
        base.Point(
            'nova.api.validation.extra_specs.base:ExtraSpecValidator.validate',
            'self name value',
            receives=True,
        ),
        base.Point('nova.api.wsgi:Router.__init__', 'self', _router),
        base.Point(
            'nova.compute.api:API.create', 'self context flavor', _create
        ),
        base.Point(
            'nova.compute.api:API._validate_and_build_base_options',
            'self context flavor boot_meta',
            _base_options,
        ),
        base.Point(
            'nova.compute.api:API._validate_flavor_image_numa_pci',
            'image flavor',
            _validate,
        ),
        base.Point(
            'nova.compute.api:API.resize',
            'self context instance flavor_id',
            _resize,
        ),
        base.Point(
            'nova.compute.api:flavors.get_flavor_by_flavor_id',
            # The order of its parameters differs between releases.
            wrapper=_get_flavor,
        ),
    ),
)
