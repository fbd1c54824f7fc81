# SPDX-License-Identifier: Apache-2.0
"""Boots guests of two flavors in turn, and compares their speed."""
