# SPDX-License-Identifier: Apache-2.0
"""The allocator, which chooses a guest's CPUs, and what a host has left.

``allocator`` explains how the modules work together.
"""
