"""Read and write file entries: a header line with format, size and checksum, and then the body."""

import contextlib
import hashlib
import os
import pathlib
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

from .._problem.errors import Error, StorageError

FORMAT = 2
_LONGEST_HEADER = 128


class Unknown(Exception):
    """A file uses a record, field or operation unknown to this release. The argument names it."""


def path_of(given: Any) -> pathlib.Path:
    if not isinstance(given, str | os.PathLike):
        raise StorageError(f"The path must be a string or a pathlib.Path; got {given!r}.")
    if "\0" in (text := os.fsdecode(given)):
        raise StorageError(f"The path {text!r} has a null character.")
    # Path.expanduser would fail on a name such as ~old.fbq.
    return pathlib.Path(os.path.expanduser(text))


def is_file(path: pathlib.Path) -> bool:
    """Return whether a regular file exists at `path`, and raise if anything else is there.

    A pipe, for example, would block a read or be replaced by a write.
    """
    try:
        if stat.S_ISREG(mode := path.stat().st_mode):
            return True
    except FileNotFoundError:
        return False
    raise OSError(f"it is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")


def check_writable(path: pathlib.Path) -> None:
    """Raise if `path` is read-only, because a rename would replace even a protected file."""
    with failing_as("write", path):
        if is_file(path) and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise OSError("it is read-only")


@contextlib.contextmanager
def failing_as(action: str, path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {action} {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Turn any failure to parse a body into a `StorageError`.

    A correct checksum does not prove that this release of fbsde_q wrote the body.
    """
    try:
        yield
    except Error:
        raise
    except Unknown as unknown:
        raise StorageError(
            f"{name} is from a newer release: this one does not know '{unknown}'. Upgrade fbsde_q."
        ) from None
    except Exception as error:
        raise StorageError(f"{name} has been altered: its contents do not fit together.") from error


def write(file: BinaryIO, kind: str, body: bytes) -> None:
    file.write(f"fbsde_q {kind} {FORMAT} {len(body)} {hashlib.sha256(body).hexdigest()}\n".encode())
    file.write(body)
    file.flush()
    os.fsync(file.fileno())


def replace(path: pathlib.Path, kind: str, body: bytes) -> None:
    """Replace `path` atomically by a file of one entry. A failure leaves it unchanged."""
    check_writable(path)
    with failing_as("write", path):
        target = path.resolve()
        draft = target.with_name(f".fbsde_q-{secrets.token_hex(8)}")
        try:
            with open(draft, "xb") as file:
                write(file, kind, body)
            # The target may not exist, or its disk may have no permissions.
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


def read(file: BinaryIO, kind: str) -> tuple[int, bytes]:
    """Read and verify the next entry, and return its format number and its body."""
    line, name = file.readline(_LONGEST_HEADER), file.name
    if b"fbsde_q ".startswith(line[:8]) and not line.endswith(b"\n") and not file.read(1):
        raise StorageError(f"{name} is cut short: it ends within its header.")
    if not (start := re.match(rb"fbsde_q ([a-z]+) (\d+) ", line)):
        raise StorageError(f"{name} is not a {kind} of fbsde_q, or its header has been altered.")
    if start[1].decode() != kind:
        raise StorageError(f"{name} holds a {start[1].decode()}, not a {kind}.")
    if int(start[2]) > FORMAT:
        raise StorageError(
            f"{name} has the newer format {int(start[2])}, and this release reads up to format "
            f"{FORMAT}. Upgrade fbsde_q."
        )
    rest = re.fullmatch(rb"(\d+) ([0-9a-f]{64})\n", line[start.end() :])
    if rest is None or int(start[2]) < 1:
        raise StorageError(f"{name} has been altered: its header is damaged.")
    size, left = int(rest[1]), os.fstat(file.fileno()).st_size - file.tell()
    if left < size:
        raise StorageError(f"{name} is cut short: {size - left:,} bytes are missing.")
    body = file.read(size)
    if hashlib.sha256(body).hexdigest() != rest[2].decode():
        raise StorageError(f"{name} has been altered or damaged: its checksum does not match.")
    return int(start[2]), body
