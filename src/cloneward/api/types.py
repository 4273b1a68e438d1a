"""What the entry points take, for editors and type checkers. None stands for an option's default.

The options are defined and described in `cloneward.options`. tests/api/test_types.py keeps the two alike.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from os import PathLike
from typing import Any, Literal, TypedDict

import torch

from cloneward.attacks import Attack
from cloneward.data.images import Dataset
from cloneward.defenses import Defense
from cloneward.options.commands import Augmentation, Precision, RecipeName, Thief, Treatment
from cloneward.options.model import CropOffset, InputType, Interpolation, Layout, OutputKind
from cloneward.options.serving import OnAlarm, QuotaPeriod

FilePath = str | PathLike[str]
DataSource = FilePath | Sized | torch.utils.data.Dataset[Any] | Dataset
"""What has a size is an array, a pair (images, labels), a mapping of splits, or a sequence of images."""
Count = int | float | str
"""A whole number, which may be written as 10_000, 1e4 or "10k"."""
Numbers = float | str | Iterable[float | str]
AttackChoice = str | Mapping[str, Any] | Attack
DefenseChoice = str | Mapping[str, Any] | Defense


class _Device(TypedDict, total=False):
    device: str | None


class _Work(_Device, total=False):
    seed: int | None


class _Jobs(TypedDict, total=False):
    cache: FilePath | None
    workers: int | None
    overwrite: bool | None
    dry_run: bool | None


class ModelKwargs(TypedDict, total=False):
    """These keywords describe a model, and are those of `export`."""

    pixel_range: Numbers | None
    mean: Numbers | None
    std: Numbers | None
    bgr: bool | None
    layout: Layout | None
    input_shape: Numbers | None
    resize: int | None
    crop: int | None
    crop_offset: CropOffset | None
    resize_steps: str | None
    squash: bool | None
    interpolation: Interpolation | None
    input_values: str | Mapping[str, float] | Iterable[str] | None
    output: str | int | None
    output_kind: OutputKind | None
    classes: int | None
    class_order: str | Iterable[str | int] | None
    threshold: float | None
    arch: str | None
    weights: str | None
    trust: bool | None
    expect_accuracy: float | str | None


class LoadKwargs(ModelKwargs, total=False):
    """These are the keywords of `load`."""

    protocol: Literal["auto", "v2", "v1", "mlflow", "torchserve"] | None
    input_name: str | None
    input_type: InputType | None
    endpoint_labels: str | None
    request_batch: Count | None
    rate_limit: float | None
    max_queries: Count | None
    timeout: float | None
    retries: int | None
    token_env: str | None
    token_header: str | None


class _Attacks(_Work, _Jobs, total=False):
    attack: AttackChoice | Sequence[AttackChoice] | None
    budget: Count | None
    backbone: FilePath | Sequence[FilePath] | None
    price: float | str | None
    label_price: float | str | None
    answers: Literal["probabilities", "label"] | None
    clone: str | None
    pool: DataSource | None
    field: DataSource | None
    known_images: Count | None
    repeats: int | None
    fail_above: float | None
    fail_gain: float | None
    fail_for: Thief | Sequence[Thief] | None
    baseline: FilePath | None
    treatment: Treatment | Sequence[Treatment] | None
    defense_aware: bool | None
    transfer: bool | None
    transfer_epsilon: float | None
    diagnose: bool | None
    evaluation_images: Count | None
    show_images: bool | None


class _Calibration(ModelKwargs, total=False):
    max_accuracy_drop: float | None
    validation: DataSource | None
    key_file: FilePath | None


class AuditKwargs(_Attacks, LoadKwargs):
    """These are the keywords of `audit`."""


class CompareKwargs(_Attacks, _Calibration, total=False):
    """These are the keywords of `compare`."""

    defense: DefenseChoice | Sequence[DefenseChoice] | None
    defense_pool: DataSource | None


class HardenKwargs(_Work, _Calibration, total=False):
    """These are the keywords of `harden`."""

    defense: DefenseChoice | None
    pool: DataSource | None
    watermark: bool | None
    watermark_l1: float | None
    watermark_flips: float | None
    beacon: str | None


class VerifyKwargs(LoadKwargs, _Device, total=False):
    """These are the keywords of `verify`."""

    pool: DataSource | None
    budget: Count | None
    key_file: FilePath | None
    commitment: str | Sequence[str] | None
    seal: str | None
    clients: FilePath | None
    state: FilePath | None
    overwrite: bool | None


class TrainKwargs(_Work, total=False):
    """These are the keywords of `train`."""

    arch: str | None
    recipe: RecipeName | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    augment: Augmentation | None
    resize: int | None
    crop: int | None
    precision: Precision | None


class ScanKwargs(_Device, total=False):
    """These are the keywords of `scan`."""

    overwrite: bool | None


class ServeKwargs(ModelKwargs, _Device, total=False):
    """These are the keywords of `serve`."""

    host: str | None
    port: int | None
    name: str | None
    max_batch: Count | None
    max_body_mb: float | None
    max_queue: Count | None
    max_megapixels: float | None
    allow_no_token: bool | None
    clients: FilePath | None
    client_header: str | None
    rate_limit: float | None
    quota: Count | None
    quota_period: QuotaPeriod | None
    on_alarm: OnAlarm | None
    alarm_webhook: str | None
    state: FilePath | None
    keep_evidence: bool | None
    evidence_mb: float | None
    evidence_days: float | None
    mark_clients: bool | None


class RunKwargs(_Device, _Jobs, total=False):
    """These are the keywords of `run`."""

    scale: str | None
    data_dir: FilePath | None
    ray: str | None
    gpus_per_run: float | None
