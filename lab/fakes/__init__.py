# SPDX-License-Identifier: Apache-2.0
"""Everything in the lab that is not the real thing."""
