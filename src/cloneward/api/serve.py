"""`cloneward.serve`."""

from collections.abc import Callable
from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.load import load_local
from cloneward.api.messages import names_keywords
from cloneward.api.types import ServeKwargs
from cloneward.loading.load import ModelSource
from cloneward.options.model import ModelOptions
from cloneward.options.serving import ServeOptions


@names_keywords
def serve(
    model: ModelSource, *, on_ready: Callable[[str], None] = lambda url: None, **options: Unpack[ServeKwargs]
) -> None:
    """Answer HTTP requests with a plain or hardened model until interrupted.

    Args:
        model: As for `audit`, but not a URL.
        on_ready: Called with the model's URL once the server listens.
        **options: The server and model options of docs/reference.md.

    Example:
        cloneward.serve("hardened.safetensors", port=8000, on_ready=print)
    """
    from cloneward.serving.server import serve as run_server

    given = Kwargs(options, ServeOptions, ModelOptions)
    settings = given[ServeOptions]
    run_server(load_local(model, given, takes_files=True), settings, on_ready)
