"""A plain or hardened model as one ONNX file, which is run and compared with it before it is written."""

import json
import time
import timeit
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto, helper

from cloneward.data.resize import for_callers
from cloneward.defenses.hardened import Hardened
from cloneward.devices import CPU
from cloneward.errors import InputError, first_line, logger
from cloneward.exporting.graph import strip_metadata
from cloneward.exporting.outputs import answer_outputs
from cloneward.exporting.pipeline import VERDICT, Pipeline, own_graph
from cloneward.files import write_atomically
from cloneward.loading.detect.probing import check_output_survives, quirks
from cloneward.loading.formats.onnx_snapshot import TOLERANCE
from cloneward.loading.load import assumption
from cloneward.models.libraries.metadata import FRAMING, ModelMetadata
from cloneward.monitoring.hardened import monitor_of
from cloneward.targets.base import Target
from cloneward.targets.local import WrappedTarget, probe_images
from cloneward.targets.onnx import OnnxBackend
from cloneward.targets.outputs import why_not_one
from cloneward.targets.torch import ModuleBackend
from cloneward_runtime.exported import MANIFEST_KEY, Graph, Manifest
from cloneward_runtime.monitor import NO_MONITOR, NO_SKETCHES

SQUASHED = "Files are squashed to {}, as the model states no resizing. Give its audit's --resize and --crop."

_SLOW_SECONDS = 0.06
"""Beside so slow a model, a guard in torch costs little, and writing a graph would delay the start."""
_USE_SERVE = "Deploy it with `cloneward serve` instead."

_Written = tuple[bytes, float, list[str]]
"""A file's content, the largest difference that its self-check found, and notes."""


@dataclass(frozen=True)
class Exported:
    """An export reports this about the file that it wrote."""

    holds_key: bool
    """Whether the file holds a key's tables, or those that hide a defense's noise."""
    difference: float
    """The largest that the self-check found between a probability of the file and of the target."""
    notes: tuple[str, ...] = ()


def export_model(target: Target, path: Path, *, verdict: bool = False, runtime: bool = False) -> Exported:
    """Write the target as one ONNX file, but only if that is seen to answer as the target does.

    `verdict` adds the output `rejected`: whether the gate rejected each image. `runtime` adds all that
    `Shield` needs.
    """
    if is_for_runtime(target):
        raise InputError(f"{target.name} is an export for the runtime. Give the model that it was made from.")
    if verdict and runtime:
        raise InputError("An export for the runtime has the gate's verdict already. Leave out --verdict.")
    original, hardened = (target.original, target) if isinstance(target, Hardened) else (target, None)
    if hardened is not None:
        if not hardened.defense.exportable:
            raise InputError(f"The defense {hardened.defense.name} cannot be written as ONNX. {_USE_SERVE}")
        check_output_survives(original)
    if original.remote:
        raise InputError(f"{original.name} is an endpoint, which has no weights to export. Give its file.")
    if isinstance(original, WrappedTarget) and original.gives_top_only:
        raise InputError(f"{original.name} gives its top classes only. Export it without that last step.")
    if verdict and target.answer(probe_images(target.shape, 2)).flagged is None:
        raise InputError(f"{target.name} has no gate, so it has no verdict to give. Leave out --verdict.")
    seen = dict(quirks(original))
    try:
        source = own_graph(original)
        if not runtime and isinstance(target, WrappedTarget) and source and _needs_no_change(target, source):
            content, difference, notes = _as_it_is(target, source)
        else:
            content, difference, notes = _joined(target.on(CPU), verdict, runtime)
    except Exception as error:
        if cause := seen.get("answers-depend-on-batch") or seen.get("answers-at-random"):
            raise InputError(f"An export of {target.name} cannot be verified. {cause}") from error
        reason = _reason(error)
        raise InputError(f"{target.name} cannot be written as ONNX: {reason}. {_USE_SERVE}") from error
    if isinstance(original, WrappedTarget):
        notes += [*original.backend.notes, *seen.values(), *original.notes]
    holds_key = hardened is not None and (hardened.keyed or hardened.guard.noise_size > 0)
    # Whoever reads a guard can undo it, and an earlier export may hold one.
    private = hardened is not None or (source is not None and source.producer_name == "cloneward")
    write_atomically(path, content, private=private)
    return Exported(holds_key, difference, tuple(dict.fromkeys(notes)))


def graph_to_serve(target: Target) -> Graph | None:
    """Return the graph that `Shield` would run, unless the target is better served as it is."""
    threads, model = torch.get_num_threads(), target.undefended
    if not isinstance(model, WrappedTarget) or target.device != CPU or model.gives_top_only:
        return None
    if isinstance(backend := model.backend, OnnxBackend):
        if is_for_runtime(target):
            return Graph(backend.graph, target.name, threads)
    elif not (isinstance(backend, ModuleBackend) and (backend.architecture or backend.blueprint)):
        return None  # a user's own code may branch on the pixels, which a trace would hide
    if isinstance(target, Hardened) and (target.guard.noise_size or not target.defense.exportable):
        return None  # a random guard's noise should come from the operating system
    ask = partial(model.answer, probe_images(model.shape, 1))
    if min(timeit.repeat(ask, timer=time.process_time, number=1, repeat=2)) >= _SLOW_SECONDS:
        return None
    try:
        return Graph(_joined(target, verdict=False, runtime=True, quick=True)[0], target.name, threads)
    except Exception:
        logger.debug("%s is served without a graph.", target.name, exc_info=True)
        return None


def _reason(error: BaseException) -> str:
    """What went wrong, without our advice around it, which was meant for saving or loading."""
    if isinstance(error, InputError) and error.__cause__:
        return _reason(error.__cause__)
    return first_line(error).rstrip(".")


def _needs_no_change(target: WrappedTarget, source: ModelProto) -> bool:
    """Whether a plain model's own graph will do: it has no label to decide at the owner's threshold."""
    if target.threshold in (None, target.backend.stated.threshold):
        return True
    answers = answer_outputs(source, target, probe_images(target.shape), target.threshold)
    return all(output.spec.kind != "labels" for output in answers)


def _as_it_is(target: WrappedTarget, source: ModelProto) -> _Written:
    _describe(source, target, drop_in=True)
    content, images = strip_metadata(source).SerializeToString(), probe_images(target.shape)
    copied = target.changed(backend=OnnxBackend(content, target.name), taps=())
    if (difference := float((copied(images) - target(images)).abs().max())) > TOLERANCE:
        raise ValueError(f"two runs of its graph differ by {difference:.2g}")
    return content, difference, ["It was ONNX already: the file has the same graph, with all weights inside."]


def _joined(target: Target, verdict: bool, runtime: bool, quick: bool = False) -> _Written:
    own, hardened = target.undefended, target if isinstance(target, Hardened) else None
    wide = own.widened() if isinstance(own, WrappedTarget) else own
    pipeline = Pipeline(wide, None if hardened is None else hardened.guard, target.threshold, runtime)
    difference, on_an_edge = pipeline.check(quick)
    notes = list(_runtime_notes(target) if runtime else _notes(pipeline, verdict))
    if wide is not own:
        images = probe_images(own.shape)
        moved = float((wide(images) - own(images)).abs().max())
        notes.append(f"It computes in float32, not half precision, which moved a probability by {moved:.2g}.")
    if warning := assumption(target):
        notes.append(warning)
    if hardened is not None and getattr(hardened.defense, "mode", None) == "count":
        marked = " The answers still carry the watermark." if hardened.watermark else ""
        notes.append(
            "Nothing is defended: with mode=count, the gate only judges images, and every image gets its "
            f"true answer. To stop a thief, harden it again without that mode.{marked}"
        )
    if on_an_edge:
        notes.append("One test image lay on a step in the defense's answers, and the self-check left it out.")
    model = pipeline.export(verdict)
    _describe(model, target, pipeline.drop_in)
    if runtime:
        model.metadata_props.add(key=MANIFEST_KEY, value=manifest_of(target).to_json())
    return model.SerializeToString(), difference, notes


def _describe(model: ModelProto, target: Target, drop_in: bool) -> None:
    """Add what `read_metadata` reads. A `drop_in` takes the original's input, and any other takes 0..1."""
    original, resizing = target.undefended, target.resizing
    values: dict[str, Any] = {"input_shape": target.shape}
    scale: dict[str, Any] = {"pixel_range": (0, 1)}
    names = target.class_names if len(target.class_names or ()) == target.classes else None
    held = {entry.key: entry.value for entry in model.metadata_props if entry.key != MANIFEST_KEY}
    if drop_in:
        assert isinstance(original, WrappedTarget) and isinstance(original.backend, OnnxBackend)
        values["input_shape"] = original.preprocessing.shape
        scale = original.preprocessing.model_dump(include={"pixel_range", "mean", "std", "bgr"})
        names = None if names == original.backend.listed_labels else names
    if not assumption(target):
        values |= scale
    if resizing:
        values |= resizing.options()
        held = {key: text for key, text in held.items() if key not in FRAMING}
    stated = ModelMetadata.of("", values, names, target.base)
    values = stated.options.model_dump(exclude_defaults=True)
    values |= {"class_names": stated.class_names, "base_model": stated.base, "threshold": target.threshold}
    for key, value in values.items():
        if value is not None:
            held[key] = value if isinstance(value, str) else json.dumps(value)
    helper.set_model_props(model, held)


def _runtime_notes(target: Target) -> Iterator[str]:
    yield "Open it with cloneward_runtime.Shield, which keeps its other outputs from callers."
    if target.shape.is_photo and target.resizing is None:
        yield SQUASHED.format(target.shape)
    if (monitor := monitor_of(target)) is None:
        yield NO_MONITOR.format(target.name)
    elif not monitor.notices_variations:
        yield NO_SKETCHES.format(target.name)


def _notes(pipeline: Pipeline, verdict: bool) -> Iterator[str]:
    original, guard = pipeline.model, pipeline.guard
    specs = {output.spec.output: output.spec for output in pipeline.answers if pipeline.drop_in}
    if not pipeline.drop_in:
        scale = "on the original's own scale" if guard is None and assumption(original) else "in 0..1"
        yield f"It takes `images`, float32 Nx{original.shape} {scale}, and gives `probabilities`."
    elif guard is None:
        yield f"It has the original's signature, and decides its labels at {pipeline.threshold:g}."
        return
    else:
        yield f"It has the original's signature, and {original.description}."
        if dropped := [repr(value.name) for value in pipeline.source.graph.output if value.name not in specs]:
            yield f"Left out, as they would bypass the defense: the outputs {', '.join(dropped)}."
        logits = [spec for spec in specs.values() if spec.kind == "logits"]
        if any(not spec.single for spec in logits):
            yield (
                "Its logits are the logarithms of the defended probabilities. They suit a softmax, and not a "
                "multi-label model's sigmoid or a threshold."
            )
        elif logits:
            yield "Its logit is that of the defended probability, so your sigmoid and threshold still apply."
        yield "In onnxruntime it fails on pixels of another scale, even if the original took them."
        if original.shape != original.preprocessing.shape or None in (original.backend.spec.dims or (None,)):
            yield f"It was hardened on {original.shape} images, and scales every input to that size."
    if (read := original.output_spec).kind == "probabilities" and not read.single:
        outputs = original.backend.run(original.preprocessing(probe_images(original.shape, 5)))
        if why_not_one(read.rows(outputs[read.output])) == "multi-label":  # a model file does not record it
            yield "The original scores each class on its own, but the file's scores are rescaled to sum to 1."
    if verdict:
        yield f"Keep the output `{VERDICT}` from callers: it tells a cloner which answers to drop."
    elif guard is not None and guard.abstains and any(spec.kind == "labels" for spec in specs.values()):
        yield "A label cannot show an abstention, so it names the first class. Add --verdict to tell."


def manifest_of(target: Target) -> Manifest:
    """Describe a target to the runtime."""
    names = [name.encode(errors="backslashreplace").decode() for name in target.class_names or ()]
    names = names if len(names) == target.classes else list(map(str, range(target.classes)))
    counts = Counter(names)  # they become the keys of one object, and ImageNet has two classes called crane
    return Manifest(
        name=target.name,
        resizing=for_callers(target.shape, target.resizing),
        class_names=tuple(name if counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(names)),
        threshold=target.threshold,
        abstains=isinstance(target, Hardened) and target.guard.abstains,
        monitor=monitor_of(target),
        ties=target.ties if isinstance(target, Hardened) else None,
    )


def is_for_runtime(target: Target) -> bool:
    """Say whether a target was opened from an export for the runtime."""
    backend = target.backend if isinstance(target, WrappedTarget) else None
    return isinstance(backend, OnnxBackend) and MANIFEST_KEY in backend.metadata
