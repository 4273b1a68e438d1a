"""Parquet and Arrow as Hugging Face stores image sets: a column of images and one of labels."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np

from cloneward.data.readers.filesystem import File, wrap_io_errors
from cloneward.data.readers.named_arrays import IMAGE_KEYS, LABEL_KEYS, first_key
from cloneward.data.readers.parts import Part, Source, Split, is_split_like, part_name, split_named
from cloneward.data.readers.table import FEWEST_PIXELS, SPLIT, says
from cloneward.errors import InputError, listed
from cloneward.limits import check_expansion, check_memory


def read_arrow_files(files: Sequence[File], source: Source) -> Iterator[Part]:
    """Read Parquet or Arrow shards, those of the training split first."""
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"To read {files[0].name}: pip install 'cloneward[parquet]'.") from None
    check_memory(2 * sum(file.size for file in files), source.name)
    for file in sorted(files, key=lambda file: get_args(Split).index(split_named(part_name(file.path)))):
        with wrap_io_errors(file.name, pyarrow.ArrowException, UnicodeError, fix="Download it again."):
            yield from _read_shard(_read_table(file), file, source.notes)


def _read_table(file: File) -> Any:
    import pyarrow.ipc
    import pyarrow.parquet

    with file.open() as stream:
        if file.path.suffix.lower() == ".parquet":
            shard = pyarrow.parquet.ParquetFile(stream)
            groups = map(shard.metadata.row_group, range(shard.num_row_groups))
            check_expansion(file.size, sum(group.total_byte_size for group in groups), file.name)
            return shard.read()
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        return (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(stream).read_all()


def _read_shard(table: Any, file: File, notes: list[str]) -> list[Part]:
    names, classes = table.schema.names, _class_columns(table.schema.metadata)
    places = [f"row {row} of {file.name}" for row in range(len(table))]
    pixels, images = _images(table, file, places)
    label = first_key(names, LABEL_KEYS) or next((name for name in classes if name in names), None)
    cells = table[label].to_pylist() if label else []
    labels = [-1 if n is None else n for n in cells] if any(n is not None for n in cells) else None
    split = next((name for name in names if says(name, SPLIT)), None)
    splits = list(map(str, table[split].to_pylist())) if split else []
    if not any(map(is_split_like, set(splits))):
        split, splits = None, []
    if unused := [name for name in names if name not in (*pixels, label, split)]:
        advice = "" if label else " If one holds the labels, name it 'label'."
        notes.append(f"These columns are not used: {listed(unused)}.{advice}")
    whole = Part(part_name(file.path), str(file.path), images, labels, places, classes.get(label))
    return whole.divided(splits)


def _images(table: Any, file: File, places: list[str]) -> tuple[list[str], Any]:
    """The columns that hold the images, and those: encoded, as an array a cell, or with a column a pixel."""
    types = {column.name: str(getattr(column.type, "storage_type", column.type)) for column in table.schema}
    if binary := [name for name in types if "binary" in types[name]]:
        name, images = first_key(binary, IMAGE_KEYS) or binary[0], []
        for cell, place in zip(table[name].to_pylist(), places, strict=True):
            if not isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                raise InputError(f"There is no image in {place}. Save the set with its images embedded.")
            images.append(File.from_bytes(file.path, place, content))
        return [name], images
    if nested := first_key((name for name in types if "list" in types[name]), IMAGE_KEYS):
        return [nested], _nested_pixels(table[nested].combine_chunks(), file)
    numbered = [name for name in types if re.search(r"\d", name) and not name.startswith("__")]
    if len(numbered) >= FEWEST_PIXELS:
        return numbered, np.stack([table[name].to_numpy() for name in numbered], 1)
    raise InputError(
        f"{file.name} has no column of images, only {listed(types, 12)}. "
        "Store each image's encoded bytes, as Hugging Face's Image feature does."
    )


def _nested_pixels(column: Any, file: File) -> Any:
    values, shape = getattr(column, "storage", column), [len(column)]
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist() or [0]
        if len(lengths) > 1 or None in lengths:
            raise InputError(f"The arrays in {file.name} differ in size. Store encoded images instead.")
        values, shape = values.flatten(), [*shape, lengths[0]]
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _class_columns(metadata: dict[bytes, bytes] | None) -> dict[str | None, list[str]]:
    """The class names of each ClassLabel column."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return {name: list(feature["names"]) for name, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
