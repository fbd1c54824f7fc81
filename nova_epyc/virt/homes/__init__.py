# SPDX-License-Identifier: Apache-2.0
"""The part of nova-compute that measures floating guests and pins them."""
