# SPDX-License-Identifier: Apache-2.0
"""Every place where Nova is wrapped or read, one module each.

Every Python start-up imports this file, so it must import nothing.
"""
