"""The results of a sweep's steps, which stay on the device until the sweep ends."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from .._arrays import floats
from .tiles import SPARE_TILES, Field, Span


class Archive:
    """Keeps one field for each of `count` steps, from the last step to the first.

    A kernel writes its field after the one before, in an array of the span's capacity: a page. The
    pages go to the host early only if they outgrow their `room`, in bytes.
    """

    def __init__(self, span: Span, count: int, room: float) -> None:
        self.span, self.count, self.room = span, count, room
        self.per_page = (span.capacity - SPARE_TILES * span.workspace.tile) // span.size
        self.pages: list[Field] = []
        self.added = self.fetched = 0
        self.on_host = floats(np.empty((0, span.size)))

    def add(self, kernel: Callable[..., Field], *arguments: Any, **static: Any) -> None:
        slot = self.added % self.per_page
        if not slot and self.pages and len(self.pages) * self.pages[0].nbytes > self.room:
            self.fetch()
        span = self.span.after(slot * self.span.size, self.pages.pop()) if slot else self.span
        self.pages.append(kernel(span, *arguments, **static))
        self.added += 1

    def fetch(self) -> Float[np.ndarray, "count ... size"]:
        """Return the fields on the host, from the first step to the last."""
        while self.pages:
            page = self.pages.pop(0).fetch()
            fields = np.moveaxis(page.reshape(*page.shape[:-1], -1, self.span.size), -2, 0)
            if not self.fetched:
                self.on_host = np.empty((self.count, *fields.shape[1:]), fields.dtype)
            self.on_host[::-1][self.fetched :][: len(fields)] = fields
            self.fetched += len(fields)
        return self.on_host
