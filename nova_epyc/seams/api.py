# SPDX-License-Identifier: Apache-2.0
"""In nova-api: expands ``hw:sev``, and makes a contradiction a 400."""

from collections.abc import Callable, Iterator
import contextlib
import contextvars
from typing import Any

from nova import exception
from nova import objects as nova_objects

from nova_epyc import errors
from nova_epyc.seams import base
from nova_epyc.seams import encryption
from nova_epyc.seams import objects

Original = Callable[..., Any]

# A resize looks its flavor up by itself. The flavor API uses the same
# function, and must go on showing what is stored.
_resizing = contextvars.ContextVar('resizing', default=False)


@contextlib.contextmanager
def _bad_request() -> Iterator[None]:
    try:
        yield
    except errors.FlavorError as error:
        raise exception.InvalidRequest(str(error)) from None


def _check(flavor: Any, image: Any) -> None:
    with _bad_request():
        if objects.spec_of(flavor).needs_driver:
            objects.request_of(
                flavor, nova_objects.ImageMeta.from_dict(image or {})
            )


def _create(
    original: Original,
    api: Any,
    context: Any,
    flavor: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _bad_request():
        flavor = encryption.expanded(flavor)
    return original(api, context, flavor, *args, **kwargs)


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
    with _bad_request():
        return encryption.expanded(flavor) if _resizing.get() else flavor


SEAM = base.Seam(
    'API',
    (
        *objects.SEAM.points,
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
