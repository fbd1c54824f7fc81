# SPDX-License-Identifier: Apache-2.0
"""Spells ``hw:sev`` in Nova's own keys.

They are stored in the flavor, and in each instance's copy of it. Stock Nova
ignores ``hw:sev``, so without them a boot or a hard reboot would bring the
guest up unencrypted as soon as nova-epyc is gone.
"""

from collections.abc import Mapping
from typing import Any

from nova.objects import fields

from nova_epyc import errors
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import sev_keys
from nova_epyc.core.flavor import vocabulary
from nova_epyc.seams import base


def supported_models() -> tuple[str, ...]:
    # Nova 31 has plain SEV alone, and no names for models.
    models = getattr(fields, 'MemEncryptionModel', None)
    return tuple(models.ALL) if models else (sev_keys.DEFAULT_MODEL,)


def check_supported(sev: vocabulary.Sev) -> None:
    if sev.nova_model not in supported_models():
        raise errors.FlavorError(
            f'hw:sev={sev} is not supported by Nova {base.nova_version()}'
        )


def expanded(flavor: Any) -> Any:
    """Return the flavor or, if it has ``hw:sev``, a copy with Nova's keys."""
    sev = our_keys.parse(flavor.extra_specs).sev
    if sev is None:
        return flavor
    check_supported(sev)
    added = {sev_keys.ENCRYPTION: 'true'}
    if len(supported_models()) > 1:
        added[sev_keys.MODEL] = sev.nova_model
    flavor = flavor.obj_clone()
    flavor.extra_specs = {**flavor.extra_specs, **added}
    flavor.obj_reset_changes()
    return flavor


def check_expanded(extra_specs: Mapping[str, str]) -> None:
    """Raise FlavorError if Nova would ignore a flavor's ``hw:sev``."""
    sev = our_keys.parse(our_keys.usable(extra_specs)).sev
    if sev is None:
        return
    check_supported(sev)
    if sev_keys.missing(extra_specs, sev):
        raise errors.FlavorError(
            'hw:sev was not expanded into hw:mem_encryption, so the guest '
            'would not be encrypted; install nova-epyc for nova-api, then '
            'create or resize the server again'
        )
