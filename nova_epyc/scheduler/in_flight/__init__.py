# SPDX-License-Identifier: Apache-2.0
"""Counts the guests that are scheduled to a host but not yet claimed there."""
