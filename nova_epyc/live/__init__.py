# SPDX-License-Identifier: Apache-2.0
"""Reads a running cloud into a snapshot. Importing its modules needs Nova."""
