# SPDX-License-Identifier: Apache-2.0
"""A machine's ``/sys`` and ``/proc``: live, copied, or in a tar archive."""

import abc
import bz2
import collections
import contextlib
import gzip
import io
import lzma
import os
import posixpath
import tarfile
from typing import IO, cast
import zlib

from nova_epyc import errors
from nova_epyc.toolkit.readers import pasted

MAX_UNPACKED_BYTES = 512 << 20
MAX_MEMBERS = 250_000

SYSTEM = 'sys/devices/system'


class Tree(abc.ABC):
    """Files by their path from the machine's root, without the first slash."""

    #: The path of the copied directory in the copy.
    _base = ''
    #: The path of the copied directory on the machine.
    _top = ''

    @abc.abstractmethod
    def _read(self, path: str) -> bytes | None: ...

    @abc.abstractmethod
    def _names(self, path: str) -> list[str]: ...

    def read(self, path: str) -> str | None:
        """Return a file's trimmed text, or None if it is unreadable."""
        if not path.startswith(self._top):
            return None
        data = self._read(self._base + path.removeprefix(self._top))
        if data is None:
            return None
        return data.decode(errors='replace').strip('\0 \t\r\n')

    def names(self, path: str) -> list[str]:
        """Return a directory's sorted entries; none if it is unreadable."""
        if not path.startswith(self._top):
            return []
        return sorted(self._names(self._base + path.removeprefix(self._top)))

    def numbered(self, path: str, prefix: str = '') -> list[int]:
        """Return each *n* for which a directory has ``<prefix><n>``."""
        tails = (
            name.removeprefix(prefix)
            for name in self.names(path)
            if name.startswith(prefix)
        )
        return sorted(
            int(tail) for tail in tails if tail.isdecimal() and len(tail) < 19
        )

    def _find_top(self) -> None:
        """Find which directory of the machine was copied, and to where."""
        # People copy from /, /sys or deeper, often into a named folder.
        folders = sorted(self._names(''))
        for base in ('', *(f'{name}/' for name in folders[:64])):
            for top in ('', 'sys/', 'sys/devices/', f'{SYSTEM}/'):
                self._base, self._top = base, top
                if self.numbered(f'{SYSTEM}/cpu', 'cpu'):
                    return
        raise errors.TopologyError(f'holds no CPU under {SYSTEM}/cpu')


class Directory(Tree):
    def __init__(self, root: str) -> None:
        self._root = root
        self._find_top()

    def _read(self, path: str) -> bytes | None:
        path = os.path.join(self._root, path)
        # Opening a FIFO would wait for ever.
        if not os.path.isfile(path):
            return None
        try:
            with open(path, 'rb') as stream:
                return pasted.read(stream)
        except OSError:
            return None

    def _names(self, path: str) -> list[str]:
        try:
            return os.listdir(os.path.join(self._root, path))
        except OSError:
            return []


class Archive(Tree):
    """A tar archive, read into memory without following any symlink."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._files: dict[str, bytes] = {}
        self._folders: dict[str, set[str]] = collections.defaultdict(set)
        try:
            self._load(stream)
        except (tarfile.TarError, ValueError, *UNPACK_ERRORS) as error:
            raise errors.TopologyError(
                f'the archive is truncated or corrupt: {error}'
            ) from None
        self._find_top()

    def _load(self, stream: IO[bytes]) -> None:
        kept = 0
        limited = cast(IO[bytes], _LimitedStream(stream))
        with tarfile.open(fileobj=limited, mode='r:') as archive:
            for count, member in enumerate(archive, 1):
                if count > MAX_MEMBERS:
                    raise errors.InputError(
                        f'holds more than the limit of {MAX_MEMBERS} files'
                    )
                if member.size < 0:
                    raise ValueError('a file has a negative size')
                path = self._add(member.name)
                if member.islnk():
                    target = _relative_path(member.linkname)
                    self._files[path] = self._files.get(target, b'')
                elif member.isfile():
                    # tar pads a live sysfs file to the size that it claims.
                    data = limited.read(member.size).rstrip(b'\0')
                    self._files[path] = data
                    kept += len(data)
                if kept > pasted.MAX_BYTES:
                    raise _too_large(pasted.MAX_BYTES)
        # tarfile takes a missing or bad header for the end. A true end is two
        # blocks of zeros, of which it has read one.
        if limited.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError('its end mark is missing')
        # A compressor's checksum comes last.
        while limited.read(1 << 20):
            pass

    def _add(self, name: str) -> str:
        if len(name) > 1024:
            raise ValueError('a file name is over 1024 characters long')
        path = rest = _relative_path(name)
        while rest:
            rest, _, leaf = rest.rpartition('/')
            if leaf in self._folders[rest]:
                break
            self._folders[rest].add(leaf)
        return path

    def _read(self, path: str) -> bytes | None:
        return self._files.get(path)

    def _names(self, path: str) -> list[str]:
        return list(self._folders.get(path, ()))


UNPACK_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def unpacked(data: bytes) -> IO[bytes]:
    """Return a stream of the data, which decompresses it if necessary."""
    stream = io.BytesIO(data)
    if data.startswith(b'\x1f\x8b'):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    if data.startswith(b'BZh'):
        return bz2.BZ2File(stream)
    if data.startswith(b'\xfd7zXZ\0'):
        return lzma.LZMAFile(stream)
    return stream


def is_archive(data: bytes) -> bool:
    with contextlib.suppress(*UNPACK_ERRORS):
        return unpacked(data).read(262)[257:] == b'ustar'
    return False


def _relative_path(name: str) -> str:
    return posixpath.normpath(f'/{name}').lstrip('/')


def _too_large(limit: int) -> errors.InputError:
    return errors.InputError(
        f'unpacks to more than the limit of {limit >> 20} MiB'
    )


class _LimitedStream:
    """A stream that refuses to read or seek past the limits of size."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position - 1:
            raise ValueError('a header points backwards')
        if position > MAX_UNPACKED_BYTES:
            raise _too_large(MAX_UNPACKED_BYTES)
        self._position = self._stream.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= pasted.MAX_BYTES:
            raise _too_large(pasted.MAX_BYTES)
        if self._position + size > MAX_UNPACKED_BYTES:
            raise _too_large(MAX_UNPACKED_BYTES)
        data = self._stream.read(size)
        self._position += len(data)
        return data
