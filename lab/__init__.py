# SPDX-License-Identifier: Apache-2.0
"""A real OpenStack cloud with simulated EPYC hosts, on one machine.

``lab/lab.sh`` installs what the lab needs and runs this package. See
``doc/source/lab.rst``. Nothing here is part of the installed distribution.
"""
