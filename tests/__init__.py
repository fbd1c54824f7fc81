# SPDX-License-Identifier: Apache-2.0
# Nova picks eventlet or native threads here, before anything else loads.
import nova.tests.functional  # noqa: F401
