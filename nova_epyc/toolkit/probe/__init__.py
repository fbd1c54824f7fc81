# SPDX-License-Identifier: Apache-2.0
"""Measures which CPUs really share an L3. C measures; Python interprets."""
