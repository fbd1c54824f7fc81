# SPDX-License-Identifier: Apache-2.0
"""The client of Nova's API, against a small Keystone and Nova of its own."""

import http.server
import json
import os
import threading
import unittest
from unittest import mock

from nova_epyc import errors
from nova_epyc.toolkit.moving import compute_api
from tests.unit.cli import shell

SERVER = {
    'OS-EXT-SRV-ATTR:host': 'a',
    'OS-EXT-STS:vm_state': 'active',
    'OS-EXT-STS:task_state': None,
}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body, token=''):
        self.send_response(status)
        self.send_header('X-Subject-Token', token)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        case = self.server.case
        self.rfile.read(int(self.headers.get('Content-Length', 0)))
        if self.path.endswith('/auth/tokens'):
            if case.valid is None:
                return self.reply(401, {})
            token = {'expires_at': '2999-01-01T00:00:00Z', 'methods': []}
            return self.reply(201, {'token': token}, case.valid)
        if '/servers/' not in self.path:
            links = [{'rel': 'self', 'href': f'{case.url}/v2.1'}]
            version = {'id': 'v2.1', 'status': 'CURRENT', 'links': links}
            limits = {'min_version': '2.1', 'version': '2.96'}
            return self.reply(200, {'version': version | limits})
        if self.headers['X-Auth-Token'] != case.valid:
            return self.reply(401, {})
        case.served.append(self.command)
        status = case.statuses.pop(0) if case.statuses else 200
        if status is None:
            return case.ended.wait(30)
        return self.reply(status, {'server': SERVER})

    do_POST = do_GET


class ComputeApiTest(shell.Mixin, unittest.TestCase):
    def setUp(self):
        server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
        server.case, self.ended = self, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for undo in server.server_close, server.shutdown, self.ended.set:
            self.addCleanup(undo)
        self.url = f'http://127.0.0.1:{server.server_port}'
        #: The token, and the next statuses. None is no answer at all.
        self.valid, self.statuses, self.served = 'first', [], []

    def connect(self, **options):
        user = {'user_id': 'u', 'password': 'p', 'project_id': 'p'}
        cloud = {
            'auth_type': 'v3password',
            'auth': {'auth_url': f'{self.url}/v3', **user},
            'compute_endpoint_override': f'{self.url}/v2.1',
            'connect_retry_delay': 0.01,
            'status_code_retry_delay': 0.01,
            **options,
        }
        path = self.file(json.dumps({'clouds': {'c': cloud}}), 'clouds.json')
        variables = {'OS_CLIENT_CONFIG_FILE': str(path), 'no_proxy': '*'}
        self.enterContext(mock.patch.dict(os.environ, variables, clear=True))
        return compute_api.ComputeApi('c', 3600)

    def test_a_read_is_retried_and_a_silent_api_is_given_up(self):
        self.enterContext(mock.patch.object(compute_api, '_TIMEOUTS', (0, 1)))
        api = self.connect()
        self.statuses = [503, None, 502]
        self.assertEqual(('a', 'active', None), api.server('g'))
        self.statuses = [503] * 6
        self.assertRaises(compute_api.UnavailableError, api.server, 'g')

    def test_a_move_is_sent_once_whatever_clouds_yaml_says(self):
        api = self.connect(
            api_timeout=1, connect_retries=3, status_code_retries=3
        )
        for status in 503, None:
            self.statuses, self.served = [status], []
            self.assertIsNone(api.migrate('g', 'b', live=True).status)
            self.assertEqual(['POST'], self.served)

    def test_a_token_is_renewed(self):
        api = self.connect()
        api.server('g')
        self.valid = 'second'
        self.assertIsNone(api.migrate('g', 'b', live=True))
        self.assertEqual(['GET', 'POST'], self.served)
        self.valid = None
        with self.assertRaisesRegex(errors.InputError, 'no valid token'):
            api.server('g')
