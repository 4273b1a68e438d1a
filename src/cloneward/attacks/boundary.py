"""The released path of ZSDB3KD's boundary search."""

from cloneward.attacks.data_free.zsdb3kd.boundary import (
    bisect,
    boundary_gradient,
    coarse_noise,
    signs,
    step_away,
    unit,
)

__all__ = ["bisect", "boundary_gradient", "coarse_noise", "signs", "step_away", "unit"]
