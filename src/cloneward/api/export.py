"""`cloneward.export`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from cloneward.api.kwargs import Kwargs
from cloneward.api.load import load_local
from cloneward.api.messages import names_keywords
from cloneward.api.types import ModelKwargs
from cloneward.execution.output_file import open_output_file
from cloneward.exporting.export import Exported, export_model
from cloneward.loading.load import ModelSource
from cloneward.options.model import ModelOptions


@names_keywords
def export(
    model: ModelSource, out: str | Path, *, verdict: bool = False, **options: Unpack[ModelKwargs]
) -> Exported:
    """Write a plain or hardened model as one ONNX file.

    Args:
        model: As for `audit`, but not a URL.
        out: The .onnx file to write.
        verdict: Add an output that says which images the defense's gate rejected.
        **options: The model options of docs/reference.md.

    Example:
        cloneward.export("hardened.safetensors", "hardened.onnx")
    """
    with open_output_file(Path(out), ".onnx", inputs=[model]) as output:
        exported = export_model(
            load_local(model, Kwargs(options, ModelOptions)), output.draft, verdict=verdict
        )
        return replace(exported, notes=exported.notes + output.publish())
