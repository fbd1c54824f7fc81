# SPDX-License-Identifier: Apache-2.0
"""Names of servers and projects, which are tenants' text."""

import csv
import dataclasses
from http import server
import io
import json
import os
import threading
from unittest import mock

import hypothesis
from hypothesis import strategies as st

from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import keystone
from tests.unit import strategies
from tests.unit.cli import shell
from tests.unit.cli import test_cloud
from tests.unit.cli import test_servers


def named(*names):
    """Return a host whose guests a-0, a-1 and so on have these names."""
    host = test_cloud.host('a', *[shell.flavor(2, 'core')] * len(names))
    guests = tuple(
        dataclasses.replace(guest, name=name)
        for guest, name in zip(host.guests, names, strict=True)
    )
    return dataclasses.replace(host, guests=guests)


class TestCase(test_cloud.TestCase):
    def setUp(self):
        kept = {k: v for k, v in os.environ.items() if k[:3] != 'OS_'}
        self.enterContext(mock.patch.dict(os.environ, kept, clear=True))


class ResolvingTest(TestCase):
    def test_servers(self):
        flavor = inventory.Flavor('small', 1, 512)
        cloud = self.saved(
            named('db', 'web', 'web', 'a-0', 'small'),
            test_cloud.host('b'),
            flavors=[flavor],
        )
        for text in 'db', 'a-0':
            [row] = self.rows('server', 'show', text, cloud)
            self.assertEqual(('a-0', 'db'), (row['id'], row['name']))
        self.assertIn('Server db (', self.text('explain', 'db', cloud))
        self.assertIn('small fits', self.text('explain', 'small', cloud))
        self.assertIn('db (a-0)', self.text('audit', '--server=db', cloud))
        for command in 'server show', 'explain', 'audit --server':
            argv = command.split()
            self.assert_fails('ids: a-1, a-2', *argv, 'web', cloud)
            self.assert_fails("id or name 'x'", *argv, 'x', cloud)
        self.assert_fails('--names', 'explain', 'db', self.saved(named('')))

    def test_projects(self):
        projects = {'p': 'shop', 'q': 'twin', 'r': 'twin', 's': 'idle'}
        argv = (
            'server',
            'list',
            self.saved(named('db'), project_names=projects),
        )
        [row] = self.rows(*argv, '--project=shop')
        self.assertEqual(('p', 'shop'), (row['project'], row['project_name']))
        self.assertEqual([], self.rows(*argv, '--project=idle'))
        self.assert_fails('ids: q, r', *argv, '--project=twin')
        self.assert_fails('no project', *argv, '--project=shpo')
        self.assertRegex(self.text('capacity', argv[-1]), r'\nshop +1 ')

        argv = 'server', 'list', self.saved(named('db'))
        self.assert_fails('credentials', *argv, '--project=shop')
        self.assertEqual([], self.rows(*argv, '--project', 'f' * 32))


class KeystoneTest(TestCase):
    def serve(self, status):
        """Start a Keystone. With no status it never answers."""
        over = threading.Event()

        class Handler(server.BaseHTTPRequestHandler):
            def do_GET(self):
                if not status:
                    over.wait()
                    return
                listing = self.path == '/v3/projects'
                self.send_response(status if listing else 200)
                self.end_headers()
                body = {'projects': [{'id': 'p', 'name': 'shop'}]}
                if not listing:
                    links = [{'rel': 'self', 'href': endpoint}]
                    version = {'id': 'v3.14', 'status': 'stable'}
                    body = {'version': version | {'links': links}}
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        api = server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
        threading.Thread(target=api.serve_forever, args=(0.01,)).start()
        for cleanup in api.server_close, api.shutdown, over.set:
            self.addCleanup(cleanup)
        endpoint = f'http://127.0.0.1:{api.server_port}/v3'
        cloud = {'auth_type': 'none', 'identity_endpoint_override': endpoint}
        path = self.file(json.dumps({'clouds': {'test': cloud}}), 'c.json')
        os.environ['OS_CLIENT_CONFIG_FILE'] = str(path)

    def test_names_are_read_and_a_failure_is_never_an_empty_bill(self):
        argv = 'server', 'list', self.saved(named('db')), '--os-cloud=test'
        self.serve(200)
        [row] = self.rows(*argv, '--project=shop')
        self.assertEqual('shop', row['project_name'])
        for status in 403, None:
            self.serve(status)
            with mock.patch.object(keystone, 'TIMEOUT_SECONDS', 0.2):
                by_id = self.cli(*argv, '--project=p')
                by_name = self.cli(*argv, '--project=shop')
            self.assertEqual((0, 2), (by_id.status, by_name.status), by_id)
            self.assertIn('cannot read project names', by_id.err)


class EscapingTest(TestCase):
    def test_no_format_sends_a_control_character(self):
        name = 'evil\x1b[2J\x9b\u202e\r\nrow'
        host = dataclasses.replace(named(name, name), map_text=None)
        cloud = self.saved(
            host, test_cloud.host('b'), project_names={'p': name}
        )
        for command in (
            'server list',
            'server show a-0',
            'capacity',
            'audit',
            'audit --project=p',
            'backout check',
            'host show a',
            'explain a-0',
        ):
            has_rows = command.split()[0] not in ('host', 'explain')
            for form in test_servers.FORMATS if has_rows else ['text']:
                argv = *command.split(), cloud, '--topology=a=1x7502'
                out = self.cli(*argv, '-f', form).out
                self.assertIn('evil', out, (command, form))
                self.assertNotIn('\nrow', out)
                self.assertTrue(out.replace('\n', '').isprintable(), out)

    def test_a_name_is_no_formula(self):
        names = '=1+1', ' +1', '-1', '@x', 'a,=1', 'Zürich'
        argv = 'server', 'list', self.saved(named(*names))
        out = self.text(*argv, '-fcsv', '-cname')
        self.assertEqual(
            ['name', "'=1+1", "' +1", "'-1", "'@x", 'a,=1', 'Zürich'],
            [cell for [cell] in csv.reader(io.StringIO(out))],
        )
        out = self.text(*argv, '-fcsv', '-cname', '--quote=none')
        self.assertNotIn(',=', out)
        self.assertEqual(names, tuple(r['name'] for r in self.rows(*argv)))

    @strategies.seeded(100)
    @hypothesis.given(st.text())
    def test_any_text_becomes_printable(self, text):
        escaped = escaping.for_terminal(text)
        self.assertTrue(escaped.isprintable())
        self.assertEqual(text.isprintable(), escaped == text)


class UnfollowedTest(TestCase):
    def test_only_what_could_refuse_a_host_is_named(self):
        x86 = inventory.Processor('x86_64')
        cloud = inventory.CloudSnapshot(
            [test_cloud.host('a', processor=x86)],
            filters=('ImagePropertiesFilter', 'SameHostFilter'),
        )
        flavor = inventory.Flavor('f', 1, 1, {'hw:tpm_version': '2.0'})
        images = [
            (('hw_architecture', 'x86_64'), ('img_hv_type', 'QEMU')),
            (('architecture', 'aarch64'), ('os_secure_boot', 'required')),
        ]
        self.assertEqual(
            'SameHostFilter hw:tpm_version architecture os_secure_boot',
            ' '.join(admission.unfollowed_checks(cloud, [flavor], images)),
        )
