"""Minimising the sum of Huber losses for many starts or resamples at once.

A bootstrap of a Chinchilla law is a thousand problems of five parameters each. SciPy solves them one at a time, and
spends minutes on its overhead where the parameters are poorly identified. Here all take their steps together.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from analysis.fits.estimates import Vector

DELTA = 1e-3  # Errors beyond this count by their size, not by their square.

type Points = Float[np.ndarray, "_problems _parameters"]
type PerRow = Float[np.ndarray, "_problems _rows"]
type Jacobians = Float[np.ndarray, "_problems _rows _parameters"]
type Model = Callable[[Points], tuple[PerRow, Jacobians]]

_MOST_STEPS = 400
_LEAST_GAIN = 1e-11  # Relative to the cost.
_DAMPING_RANGE = (1e-8, 1e8)
_RIDGE = 1e-7
_BATCH_ENTRIES = 200_000  # Problems times rows. This bounds the memory that a large table takes.


def minimise(model: Model, starts: Points, weights: PerRow, lower: Vector, upper: Vector) -> tuple[Points, Vector]:
    """Descends from each start to a local minimum within the bounds.

    Args:
        model: Gives each row's error, and its derivatives by the parameters.
        starts: Where each problem begins.
        weights: How often each problem counts each row.
        lower: The least value of each parameter.
        upper: The greatest value of each parameter.

    Returns:
        Each problem's minimum, and the weighted sum of Huber losses there.
    """
    batch_size = max(1, _BATCH_ENTRIES // weights.shape[1])
    minima = []
    costs = []
    for first in range(0, len(starts), batch_size):
        batch = slice(first, first + batch_size)
        points, cost = _descend(model, starts[batch], weights[batch], lower, upper)
        minima.append(points)
        costs.append(cost)
    return np.concatenate(minima), np.concatenate(costs)


def _descend(model: Model, starts: Points, weights: PerRow, lower: Vector, upper: Vector) -> tuple[Points, Vector]:
    """Levenberg and Marquardt's method: a step that gains is kept and makes the next one bolder."""
    points = starts.copy()
    errors, jacobians = model(points)
    costs = _cost(errors, weights)
    damping = np.ones(len(points))
    active = np.arange(len(points))
    for _ in range(_MOST_STEPS):
        room = (lower - points[active], upper - points[active])
        trials = points[active] + _steps(errors[active], jacobians[active], weights[active], damping[active], room)
        trial_errors, trial_jacobians = model(trials)
        trial_costs = _cost(trial_errors, weights[active])
        gains = costs[active] - trial_costs

        has_gained = gains > 0
        moved = active[has_gained]
        points[moved] = trials[has_gained]
        errors[moved] = trial_errors[has_gained]
        jacobians[moved] = trial_jacobians[has_gained]
        costs[moved] = trial_costs[has_gained]
        damping[active] = np.clip(damping[active] * np.where(has_gained, 1 / 3, 4), *_DAMPING_RANGE)

        is_settled = np.abs(gains) <= _LEAST_GAIN * costs[active]
        is_stuck = damping[active] >= _DAMPING_RANGE[1]
        active = active[~(is_settled | is_stuck)]
        if len(active) == 0:
            break
    return points, costs


def _cost(errors: PerRow, weights: PerRow) -> Vector:
    clipped = np.clip(errors, -DELTA, DELTA)
    return (weights * clipped * (errors - clipped / 2)).sum(axis=1)


def _steps(
    errors: PerRow, jacobians: Jacobians, weights: PerRow, damping: Vector, room: tuple[Points, Points]
) -> Points:
    """Returns a damped Newton step for each problem. `room` is how far each parameter may move down and up."""
    room_below, room_above = room
    pulls = weights * np.clip(errors, -DELTA, DELTA)
    gradients = (pulls[:, None, :] @ jacobians)[:, 0]

    # Beyond DELTA the loss has no curvature. At a damping of 1 such a row gets that of the parabola which lies above
    # its loss, so the step is safe but short. As the damping falls, the step becomes Newton's.
    sizes = np.maximum(np.abs(errors), DELTA)
    curvatures = weights * np.where(sizes > DELTA, damping[:, None] * DELTA / sizes, 1.0)
    hessians = (jacobians * curvatures[:, :, None]).transpose(0, 2, 1) @ jacobians

    # A parameter that presses against its bound stays there, and the others move as if it were a constant.
    is_free = np.where(gradients > 0, room_below < 0, room_above > 0)
    hessians *= is_free[:, :, None] & is_free[:, None, :]

    # The ridge shortens steps along which the data say nothing. Its second term keeps it from being rounded away.
    ridges = _RIDGE * damping + 1e-14 * np.trace(hessians, axis1=1, axis2=2)
    hessians += ridges[:, None, None] * np.eye(gradients.shape[1])
    steps = -np.linalg.solve(hessians, (gradients * is_free)[:, :, None])[:, :, 0]
    return np.clip(steps, room_below, room_above)
