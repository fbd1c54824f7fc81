# SPDX-License-Identifier: Apache-2.0
"""The packing, speed and race benchmarks. Run them with ``tox -e bench``."""
