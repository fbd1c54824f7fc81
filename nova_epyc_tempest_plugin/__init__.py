# SPDX-License-Identifier: Apache-2.0
"""Tempest tests of nova-epyc. They need neither Nova nor ``nova_epyc``."""
