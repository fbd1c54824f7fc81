# SPDX-License-Identifier: Apache-2.0
"""What a flavor asks for, and which CPUs of a host it gets."""
