"""The results of a sweep's steps, which stay on the device until the sweep ends."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .workspace import SPARE_TILES, Field, Span

# Receives on the host the number of a field, counted as they were added. It copies the entries.
Keep = Callable[[int, np.ndarray], None]


class Archive:
    """Packs fields of one span into pages, which are arrays of that span's capacity.

    The pages go to the host before the end only if they outgrow their `room`, in bytes.
    """

    def __init__(self, span: Span, room: float, keep: Keep) -> None:
        self.span, self.room, self.keep = span, room, keep
        self.per_page = (span.capacity - SPARE_TILES * span.workspace.tile) // span.size
        self.pages: list[Field] = []
        self.added = self.kept = 0

    def add(self, kernel: Callable[..., Field], *arguments: Any, **static: Any) -> None:
        """Have a `kernel` write its result after the last field."""
        slot = self.added % self.per_page
        if not slot and self.pages and len(self.pages) * self.pages[0].nbytes > self.room:
            self.unload()
        span = self.span.after(slot * self.span.size, self.pages.pop()) if slot else self.span
        self.pages.append(kernel(span, *arguments, **static))
        self.added += 1

    def unload(self) -> None:
        """Hand each field that is still on the device to `keep`."""
        while self.pages:
            page = self.pages.pop(0)
            for field in np.split(page.viewed(), page.size // self.span.size, axis=-1):
                self.keep(self.kept, field)
                self.kept += 1
