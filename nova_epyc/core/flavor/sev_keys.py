# SPDX-License-Identifier: Apache-2.0
"""Nova's own extra specs for ``hw:sev``, and how a stored flavor gets them."""

from collections.abc import Mapping

from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.vocabulary import Sev

ENCRYPTION = 'hw:mem_encryption'
MODEL = 'hw:mem_encryption_model'
#: Lists the keys that nova-epyc added to a flavor, separated by commas.
#: Unsetting ``hw:sev`` removes those, and none that the operator set.
ADDED = 'epyc:added_for_sev'
#: Every key that setting or unsetting ``hw:sev`` can add or remove.
MANAGED = (ENCRYPTION, MODEL, ADDED)

DEFAULT_MODEL = Sev.SEV.nova_model


def missing(extra_specs: Mapping[str, str], sev: Sev) -> dict[str, str]:
    """Return the keys to set before stock Nova would encrypt with ``sev``."""
    needed = {}
    if extra_specs.get(ENCRYPTION, '').strip().lower() not in vocabulary.TRUE:
        needed[ENCRYPTION] = 'true'
    if extra_specs.get(MODEL, DEFAULT_MODEL) != sev.nova_model:
        needed[MODEL] = sev.nova_model
    return needed


def before_set(
    stored: Mapping[str, str], given: Mapping[str, str]
) -> dict[str, str]:
    """Return a flavor's extra specs, made ready for the keys being set.

    :param stored: The flavor's extra specs now.
    :param given: The keys being set. Nova stores these itself.
    """
    specs = dict(stored)
    added = _added(stored) - set(given)
    if vocabulary.SEV.name in given:
        old, new = our_keys.read(stored).sev, vocabulary.SEV.get(given)
        if new:
            needed = missing(stored, new)
            # An operator's model is never made weaker by a first hw:sev. The
            # two contradict each other, and nova-api refuses new servers.
            if not old and MODEL in stored:
                needed.pop(MODEL, None)
            needed = {k: v for k, v in needed.items() if k not in given}
            specs |= needed
            added |= set(needed) - (set(stored) if old else set())
        elif old:
            for key in (added | {ENCRYPTION}) - set(given):
                specs.pop(key, None)
            added = set()
    specs.pop(ADDED, None)
    return specs | ({ADDED: ','.join(sorted(added))} if added else {})


def after_unset(stored: Mapping[str, str]) -> dict[str, str]:
    """Return a flavor's extra specs, less what was added for ``hw:sev``."""
    added = _added(stored)
    # A flavor that the operator's own key keeps encrypted keeps its model.
    if ENCRYPTION in stored and ENCRYPTION not in added:
        added = set()
    return {k: v for k, v in stored.items() if k not in (*added, ADDED)}


def _added(stored: Mapping[str, str]) -> set[str]:
    listed = stored.get(ADDED, '').split(',')
    return {k for k in (ENCRYPTION, MODEL) if k in listed and k in stored}
