# SPDX-License-Identifier: Apache-2.0
"""Dumps of real machines, which are kept outside the repository."""

import pathlib

HOSTS = pathlib.Path(__file__).resolve().parents[2] / 'shared' / 'hosts'


def read(case, name):
    if not HOSTS.is_dir():
        case.skipTest(f'the dumps of real machines are not in {HOSTS}')
    return (HOSTS / name).read_text()
