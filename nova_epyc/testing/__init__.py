# SPDX-License-Identifier: Apache-2.0
"""Real Nova in one process, over simulated EPYC hypervisors."""
