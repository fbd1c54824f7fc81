# SPDX-License-Identifier: Apache-2.0
"""L3-aware placement of Nova guests on AMD EPYC."""
