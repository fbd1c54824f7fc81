# SPDX-License-Identifier: Apache-2.0
"""The EPYC generations, by CPUID family and model."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Generation:
    name: str
    family: int
    #: The CPUID model of a typical part.
    model: int
    #: None where only the kernel can say which L3 domains share a CCD.
    l3s_per_ccd: int | None
    #: The newest of libvirt's CPU models that the generation can run.
    guest_model: str
    #: The generation's kinds of encrypted memory, as Nova names them.
    encryption: tuple[str, ...] = ('amd-sev', 'amd-sev-es', 'amd-sev-snp')
    #: The first and last of each range of CPUID models, if there are several.
    model_ranges: tuple[tuple[int, int], ...] = ()

    def has_model(self, model: int) -> bool:
        if self.model_ranges:
            return any(low <= model <= high for low, high in self.model_ranges)
        # AMD gives each die a range of 16. Linux's ranges for a whole Zen core
        # also hold desktop and mobile parts, which have other dies.
        return model // 16 == self.model // 16


GENERATIONS = (
    Generation('naples', 0x17, 0x01, 2, 'EPYC', ('amd-sev',)),
    Generation('rome', 0x17, 0x31, 2, 'EPYC-Rome', ('amd-sev', 'amd-sev-es')),
    Generation('milan', 0x19, 0x01, 1, 'EPYC-Milan'),
    Generation('genoa', 0x19, 0x11, 1, 'EPYC-Genoa'),
    # Siena has Bergamo's dies and its CPUID signature.
    Generation('bergamo', 0x19, 0xA0, 2, 'EPYC-Genoa'),
    Generation('turin', 0x1A, 0x02, 1, 'EPYC-Turin'),
    Generation('turin-dense', 0x1A, 0x11, 1, 'EPYC-Turin'),
    Generation(
        'zen6',
        0x1A,
        0x50,
        None,
        'EPYC-Turin',
        model_ranges=((0x50, 0x5F), (0x80, 0xAF), (0xC0, 0xCF), (0xD8, 0xEF)),
    ),
)

BY_NAME = {each.name: each for each in GENERATIONS}
#: libvirt's EPYC CPU models, oldest first.
GUEST_MODELS = tuple(dict.fromkeys(each.guest_model for each in GENERATIONS))


def identify(family: int, model: int) -> Generation | None:
    """Return the generation of an AMD CPUID family and model, if known."""
    for generation in GENERATIONS:
        if generation.family == family and generation.has_model(model):
            return generation
    return None


def from_cpuid(vendor: str, family: str, model: str) -> Generation | None:
    """Return the generation that ``/proc/cpuinfo`` fields name, if known."""
    if vendor.strip() != 'AuthenticAMD':
        return None
    try:
        return identify(int(family), int(model))
    except ValueError:
        return None
