# SPDX-License-Identifier: Apache-2.0
"""Sphinx configuration."""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / 'ext'))

project = 'nova-epyc'
extensions = ['epyc_reference', 'oslo_config.sphinxext', 'reno.sphinxext']
highlight_language = 'text'
html_show_copyright = False
