# SPDX-License-Identifier: Apache-2.0
"""What a guest is shown: shape, distances and CPU model."""
