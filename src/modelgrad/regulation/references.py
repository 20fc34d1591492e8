"""The set points of imagined rollouts: steps, ramps and smooth courses."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from modelgrad.recipe import RECIPE

Points = Float[np.ndarray, "row tracked"]
Course = Float[np.ndarray, "time row tracked"]

KNOTS = 16


class References:
    def __init__(self, rests: Float[np.ndarray, "point tracked"], pace: int, settles: bool) -> None:
        self.rests, self.pace = rests, pace
        # Large steps can send an unstable rig past saving, which teaches nothing until the small
        # ones are mastered. So they start at this share of their size, and grow.
        self.stride = 1.0 if settles else RECIPE.regulator.first_stride

    def step(self, now: Points, random: np.random.Generator) -> Points:
        """Toward operating points: many go all the way, and many are small."""
        now = now.clip(self.rests.min(0), self.rests.max(0))
        shares = np.minimum(1.7 * random.random((len(now), 1)), 1) ** 2
        return now + (random.choice(self.rests, len(now)) - now) * shares * self.stride

    def moving(
        self, now: Points, times: Float[np.ndarray, " time"], random: np.random.Generator
    ) -> Course:
        """From one operating point toward the next, in straight lines or in half waves."""
        rows, knots = len(now), [now]
        while len(knots) <= KNOTS:
            knots.append(self.step(knots[-1], random))
        least, most = np.log(RECIPE.regulator.sweeps)
        usual = max(self.pace, 8) * np.exp(random.uniform(least, most, rows))
        lengths = usual * random.uniform(0.6, 1.4, (KNOTS, rows))
        lines, ends = random.random(rows) < 0.5, np.vstack([np.zeros(rows), lengths.cumsum(0)])
        places = np.transpose([np.interp(times, each, range(KNOTS + 1)) for each in ends.T])
        legs = places.astype(int).clip(max=KNOTS - 1)
        shares = np.where(lines, places - legs, np.sin(np.pi / 2 * (places - legs)) ** 2)
        starts, goals = (np.array(knots)[legs + each, np.arange(rows)] for each in (0, 1))
        return starts + shares[..., None] * (goals - starts)


def paced(
    now: Float[Tensor, "row tracked"],
    set_points: Float[Tensor, "time row tracked"],
    settle: float | None,
) -> Float[Tensor, "time row tracked"]:
    """The set points or, given a settling time, a course that is within 2% of them by then."""
    if not settle:
        return set_points
    kept, course = 0.02 ** (1 / settle), [now]
    for set_point in set_points:
        course.append(set_point + kept * (course[-1] - set_point))
    return torch.stack(course[1:])
