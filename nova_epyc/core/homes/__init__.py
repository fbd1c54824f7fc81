# SPDX-License-Identifier: Apache-2.0
"""Homes for floating vCPUs: the policy, and the arithmetic of their pins."""
