"""A name for the code behind a result, so that stored work is not reused after that code has changed."""

import ast
import hashlib
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def source_digest(*things: object) -> str:
    """Hash the modules that define these objects, and all that they import from the same project."""
    names = {thing.__module__ for thing in things}
    waiting, digests = list(names), set()
    while waiting:
        digest, imported = _read(waiting.pop())
        digests.add(digest)
        waiting += imported - names
        names |= imported
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


@cache
def _read(name: str) -> tuple[bytes, frozenset[str]]:
    """Once a process, which goes on running the code that it has imported."""
    if (file := _file(name)) is None:
        return b"", frozenset()
    source, imported = file.read_bytes(), list[str]()
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return hashlib.sha256(source).digest(), frozenset(other for other in imported if _is_beside(other, name))


def _is_beside(other: str, name: str) -> bool:
    """Whether a module belongs to the same package as `name`, to cloneward, or to the user's own files."""
    top = other.partition(".")[0]
    if top in (name.partition(".")[0], "cloneward", "cloneward_runtime"):
        return True
    file = None if top in sys.stdlib_module_names else _file(top)
    return file is not None and _INSTALLED.isdisjoint(file.parts)


def _file(name: str) -> Path | None:
    """Find a module's source without importing it. A notebook has none, nor has a name that is no module."""
    top, *below = name.split(".")
    places = [Path(getattr(sys.modules.get(name), "__file__", None) or "")]
    with suppress(ImportError, ValueError):
        if spec := find_spec(top):
            inside = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
            places += [file for path in inside for file in (path / "__init__.py", path.with_suffix(".py"))]
            places += [] if below else [Path(spec.origin or "")]
    return next((file for file in places if file.suffix == ".py" and file.is_file()), None)
