"""Networks of timm, torchvision and transformers. Each takes seconds to import, so that waits for its use."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Keep a library from logging, warning and drawing progress bars."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if library == "transformers":
            bars = import_module("transformers.utils.logging")
            if bars.is_progress_bar_enabled():
                bars.disable_progress_bar()
                undo.callback(bars.enable_progress_bar)
        elif library == "huggingface_hub":
            hub = import_module("huggingface_hub.utils")
            if not hub.are_progress_bars_disabled():
                hub.disable_progress_bars()
                undo.callback(hub.enable_progress_bars)
        yield
