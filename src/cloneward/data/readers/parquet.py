"""Parquet as Hugging Face stores image sets: a column of encoded images and one of labels."""

import json
from collections.abc import Sequence
from typing import Any

from cloneward.data.decode.image_files import lazy_image
from cloneward.data.readers.filesystem import File
from cloneward.data.readers.npz import LABEL_KEYS, plain_key
from cloneward.data.readers.raw import LazyImage, RawDataset, RawSplit, Split, split_named
from cloneward.errors import InputError, first_line
from cloneward.limits import check_expansion, check_memory


def read_parquet_files(files: Sequence[File], source_name: str) -> RawDataset:
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"{source_name} is Parquet. To read it: pip install 'cloneward[parquet]'.") from None
    check_memory(2 * sum(file.size for file in files), source_name)
    raw = RawDataset({})
    rows: dict[Split, tuple[list[LazyImage], list[Any]]] = {}
    for file in files:
        try:
            images, labels, names = _read_shard(file)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f"Cannot read {file.name}: {first_line(error).rstrip('.')}. Download it again."
            ) from error
        collected = rows.setdefault(split_named(*file.path.parts[::-1]), ([], []))
        collected[0].extend(images)
        collected[1].extend(labels)
        raw.class_names = raw.class_names or names
    for split, (images, labels) in rows.items():
        raw.splits[split] = RawSplit(images, labels if any(n is not None for n in labels) else None)
    return raw


def _read_shard(file: File) -> tuple[list[LazyImage], list[Any], list[str] | None]:
    import pyarrow.parquet

    with file.open() as stream:
        shard = pyarrow.parquet.ParquetFile(stream)
        schema, groups = shard.schema_arrow, range(shard.num_row_groups)
        check_expansion(
            file.size, sum(shard.metadata.row_group(n).total_byte_size for n in groups), file.name
        )
        image = next((column.name for column in schema if "binary" in str(column.type)), None)
        if image is None:
            raise InputError(
                f"{file.name} has no column of images, only {', '.join(schema.names)}. "
                "Store each image's encoded bytes, as Hugging Face's Image feature does."
            )
        classes = _class_columns(schema.metadata)
        usual = [name for key in LABEL_KEYS for name in schema.names if plain_key(name) == key]
        label = next((name for name in (*usual, *classes) if name in schema.names), None)
        table = shard.read([image, label] if label else [image])
    images = []
    for row, cell in enumerate(table[image].to_pylist()):
        name = f"row {row} of {file.name}"
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise InputError(f"There is no image in {name}. Save the set with its images embedded.")
        images.append(lazy_image(File.from_bytes(file.path, name, content)))
    return (images, table[label].to_pylist(), classes.get(label)) if label else (images, [], None)


def _class_columns(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """The class names of each ClassLabel column."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        return {name: list(feature["names"]) for name, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
