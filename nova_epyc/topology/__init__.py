# SPDX-License-Identifier: Apache-2.0
"""What a host is: an immutable model, and its readers."""
