# SPDX-License-Identifier: Apache-2.0
"""What earlier releases stored, and the script that records one."""
