# SPDX-License-Identifier: Apache-2.0
"""Extra spec validators. nova-api fails to start if this fails to import."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_epyc.api import extra_specs
from nova_epyc.api import servers
from nova_epyc.core.flavor import vocabulary


class _Validator(base.ExtraSpecValidator):
    """Accepts exactly what the scheduler and the driver can read."""

    def __init__(self, key: vocabulary.Key[Any]) -> None:
        super().__init__(
            name=key.name,
            description=key.description,
            value={'type': key.type, 'description': key.values},
        )

    def validate(
        self, name: str, value: str, *args: Any, **kwargs: Any
    ) -> None:
        extra_specs.check({name: value})


def register() -> list[base.ExtraSpecValidator]:
    # This entry point is the only one through which nova-api loads us.
    servers.SEAM.install()
    return [_Validator(key) for key in vocabulary.KEYS]
