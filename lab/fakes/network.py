# SPDX-License-Identifier: Apache-2.0
"""A network API with nothing in it.

Nova lists ports and security groups even for a server without a network.
"""

import json
from wsgiref.types import StartResponse
from wsgiref.types import WSGIEnvironment


def application(
    environ: WSGIEnvironment, start_response: StartResponse
) -> list[bytes]:
    """Answer every listing with an empty list, and refuse any change."""
    path = environ['PATH_INFO'].strip('/').removesuffix('.json')
    status = '200 OK'
    body: dict[str, object]
    if environ['REQUEST_METHOD'] != 'GET':
        status = '501 Not Implemented'
        body = {'NeutronError': {'message': 'The lab has no networks.'}}
    elif not path:
        link = {'rel': 'self', 'href': f'http://{environ["HTTP_HOST"]}/v2.0/'}
        body = {
            'versions': [{'id': 'v2.0', 'status': 'CURRENT', 'links': [link]}]
        }
    else:
        body = {path.rpartition('/')[2].replace('-', '_'): []}
    start_response(status, [('Content-Type', 'application/json')])
    return [json.dumps(body).encode()]
