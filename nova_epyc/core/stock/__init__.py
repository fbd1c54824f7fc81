# SPDX-License-Identifier: Apache-2.0
"""A model of what stock Nova and Placement decide, which needs neither."""
