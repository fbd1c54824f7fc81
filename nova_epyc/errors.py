# SPDX-License-Identifier: Apache-2.0
"""Errors whose message is written for the operator."""


class Error(Exception):
    """An error of nova-epyc. Show its message, never a traceback."""


class InputError(Error):
    """A file, an option or a service that a command needs is unusable."""


class TopologyError(Error):
    """A description of a host is unreadable or contradicts itself."""


class HostMapError(Error):
    """A host map is corrupt, or newer than this release."""


class FlavorError(Error):
    """An extra spec is unreadable or contradicts another."""


class GuestError(Error):
    """A host cannot give a guest the virtual hardware that it needs."""


class MoveError(Error):
    """A plan cannot safely be carried any further."""


class SeamError(Error):
    """The installed Nova differs from what a seam expects."""
