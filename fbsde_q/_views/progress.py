"""A progress bar for terminals and notebooks."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._limits import Progress, Tick, no_tick
from .._problem.errors import flag


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Progress]:
    """Yield a function that starts each phase of a progress bar.

    By default the bar is shown only in a terminal or a notebook.
    """
    if wanted is None:
        wanted = "ipykernel" in sys.modules or sys.stderr.isatty()
    if not flag("progress", wanted):
        yield lambda label, total: no_tick
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets tqdm warns, and draws in text.
        from tqdm.auto import tqdm

    with tqdm(desc="planning", leave=False, unit="step") as bar:

        def start(label: str, total: int | None) -> Tick:
            bar.set_description(label, refresh=False)
            bar.total = total
            bar.reset()
            return bar.update

        yield start
