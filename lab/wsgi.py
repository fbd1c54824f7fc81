# SPDX-License-Identifier: Apache-2.0
"""Serve one WSGI application: ``python -m lab.wsgi MODULE PORT``.

keystone and Nova parse ``sys.argv`` when they are imported, and fail on the
flags of the ``gunicorn`` command.
"""

import importlib
import sys
from wsgiref.types import WSGIApplication

from gunicorn.app import base


class _Server(base.BaseApplication):
    def __init__(self, module: str, port: str) -> None:
        self._module = module
        self._port = port
        super().__init__()

    def load_config(self) -> None:
        self.cfg.set('bind', f'127.0.0.1:{self._port}')
        self.cfg.set('threads', 8)
        # A worker that is slow on a busy machine is not a hung one.
        self.cfg.set('timeout', 0)
        # Clients would now and then reuse a connection as it expires.
        self.cfg.set('keepalive', 0)

    def load(self) -> WSGIApplication:
        module = importlib.import_module(self._module)
        application: WSGIApplication = module.application
        return application


if __name__ == '__main__':
    server = _Server(*sys.argv[1:])
    del sys.argv[1:]
    server.run()
