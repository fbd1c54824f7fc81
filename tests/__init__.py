# SPDX-License-Identifier: Apache-2.0
# Nova picks eventlet or native threads here, before anything else loads.
import nova.tests.functional

# isort: split
import logging

import nova.test  # noqa: F401

# That sent every log line to the terminal. Nova's test cases keep their own.
logging.getLogger().handlers = [logging.NullHandler()]
