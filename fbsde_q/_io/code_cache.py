"""An on-disk cache of compiled code, for the command line. The library itself never enables it."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_FOLDER = "jax_compilation_cache_dir"
_MOST_BYTES = 2**29


@contextlib.contextmanager
def code_cache(is_wanted: bool) -> Iterator[None]:
    """Turn JAX's persistent compilation cache on or off for a while."""
    folder = (jax.config.values[_FOLDER] or _own_folder()) if is_wanted else None
    # By default JAX keeps only what took a second to compile, but a solve has many small programs.
    wanted = {_FOLDER: folder, "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in wanted}
    try:
        _configure(wanted)
        yield
    finally:
        _configure(before)


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads those settings once. This deletes no code.


def _own_folder() -> str | None:
    """Prepare a folder in the user's cache, or return None if that fails."""
    folder = platformdirs.user_cache_path("fbsde-q", appauthor=False) / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private, since its code is run.
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is read-only")
    except OSError as error:
        print(f"fbsde-q: compiled code is not kept: {error}", file=sys.stderr)
        return None
    with contextlib.suppress(OSError):  # Another run may be trimming it too.
        _trim(folder)
    return str(folder)


def _trim(folder: pathlib.Path) -> None:
    """Delete the oldest entries until the cache is within `_MOST_BYTES`."""
    total = 0
    for entry in sorted(folder.glob("*-cache"), key=lambda x: -x.stat().st_mtime):
        total += entry.stat().st_size
        if total > _MOST_BYTES:
            entry.unlink()
