"""A target as the runtime sees it: what it must know besides the graph."""

from collections import Counter

from cloneward.data.decode import for_callers
from cloneward.defenses.hardened import Hardened
from cloneward.exporting.pipeline import own_graph
from cloneward.monitoring.hardened import monitor_of
from cloneward.targets.base import Target
from cloneward_runtime.exported import MANIFEST_KEY, Manifest


def manifest_of(target: Target) -> Manifest:
    """Describe a target to the runtime."""
    return Manifest(
        name=target.name,
        resizing=for_callers(target.shape, target.resizing),
        class_names=_distinct_names(target),
        threshold=target.threshold,
        abstains=isinstance(target, Hardened) and target.guard.abstains,
        monitor=monitor_of(target),
        ties=target.ties if isinstance(target, Hardened) else None,
    )


def is_for_runtime(target: Target) -> bool:
    """Say whether a target was opened from an export for the runtime."""
    source = own_graph(target)
    return source is not None and any(entry.key == MANIFEST_KEY for entry in source.metadata_props)


def _distinct_names(target: Target) -> tuple[str, ...]:
    """As keys of one object. ImageNet, for one, has two classes called crane."""
    texts = [name.encode(errors="backslashreplace").decode() for name in target.class_names or ()]
    texts = texts if len(texts) == target.classes else list(map(str, range(target.classes)))
    counts = Counter(texts)
    return tuple(text if counts[text] == 1 else f"{text} ({number})" for number, text in enumerate(texts))
