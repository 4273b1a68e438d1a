"""The shape of one image. Everywhere outside a model's wrapper, a batch is float32 NCHW in 0..1."""

from cloneward_runtime.shape import ImageShape as ImageShape
