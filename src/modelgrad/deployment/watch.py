"""Finds a reading that jumps or sticks, from the readings and the actions before it.

Equal readings alone prove nothing: a clean or coarse sensor gives them whenever the rig rests. They
are stuck only if the sensor was noisy until then, or if the actions must have moved the rig.
"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from modelgrad.data.scaling import Scaling
from modelgrad.deployment.safeguards import GRAINS, Motion

# Jitter is the share of about this many of a sensor's latest changes that looked like noise. It
# is stuck when its equal rows times that share reach STILL: 12 rows of a finely resolved sensor.
CHANGES, STILL, NOISY = 32, 6, 0.1
# An action is far from holding the rig where it is beyond this share of what the actions can do.
FAR = 0.35
# Close to a set point, a change must be this many times as large to be due.
CLOSE = 6
# While a reading repeats, the model hurries, so that it is at rest when a coarse sensor's rig is.
HURRY = 2.5

Readings = Float[Tensor, "row state"]
Flags = Bool[Tensor, "row state"]
Flag = Bool[Tensor, "row 1"]


def constant(values: np.ndarray) -> nn.Buffer:
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))


class Record(NamedTuple):
    """What is remembered of each sensor. Zeros mean that it has not been read yet."""

    started: Readings
    last: Readings
    step: Readings
    # The smallest change so far, which is the resolution of a coarse sensor.
    grain: Readings
    # The last reading that was believed, and if `accused`, the one that jumped or stuck.
    believed: Readings
    accused: Readings
    suspect: Readings
    jitter: Readings
    # Rows of equal readings, and those of them in which a change was due.
    equal: Readings
    overdue: Readings
    # What each input has done to each state according to the model: in all, and since the
    # reading last changed.
    effect: Float[Tensor, "row pair"]
    due: Float[Tensor, "row pair"]


class Watch(nn.Module):
    """Readings and disturbances come less their centre, and actions as they are."""

    def __init__(
        self,
        motion: Motion,
        scaling: Scaling,
        safe: Float[np.ndarray, " action"],
        tracked: list[int],
    ) -> None:
        super().__init__()
        inputs, states = motion.gain.shape
        self.parts = [states] * (len(Record._fields) - 2) + [inputs * states] * 2
        self.size = sum(self.parts)
        self.jump, self.noise = constant(motion.jump), constant(motion.noise)
        self.tracked = constant(np.eye(states)[tracked])
        self.floor, self.ceiling = map(constant, motion.rails - scaling.states.centre)
        self.visible, self.patience = constant(motion.visible), constant(motion.patience)
        self.dead_zone, self.speed = constant(motion.dead_zone), constant(motion.speed.ravel())
        # Products with these turn inputs into pairs, pairs into states, and states into pairs.
        self.gain = constant(np.eye(inputs).repeat(states, 1) * motion.gain.ravel())
        self.total = constant(np.tile(np.eye(states), (inputs, 1)))
        self.safe, self.usual = constant(safe), constant(scaling.actions.centre)
        self.settles, self.far = constant(motion.settles), constant(FAR * motion.reach)

    def split(self, state: Float[Tensor, "row watched"]) -> Record:
        return Record(*state.split(self.parts, -1))

    def check(
        self, reading: Readings, valid: Flag, misses: Tensor, faulted: Flag, old: Record
    ) -> tuple[Flags, Flags, Record]:
        """Which readings are bad, and which of those are stuck. One that is not `valid` is lost."""
        compared = valid & (old.started > 0)
        reading = torch.where(valid, reading, old.last)
        step = torch.where(compared, reading - old.last, 0.0)
        same, noisy = compared & (step == 0), old.jitter > NOISY
        equal, overdue = (old.equal + 1) * same, old.overdue * same
        at_rail = (reading == self.floor) | (reading == self.ceiling)
        stuck = (noisy & ~at_rail & (equal * old.jitter >= STILL)) | (overdue >= self.patience)
        distance = (reading - old.believed).abs()
        caught = stuck | (compared & (distance > self.jump * (1 + misses)))
        # Time makes any jump possible, but not one to a value that a dead sensor keeps giving.
        accused, dead = (old.accused > 0) & (misses > 0), noisy | (distance > 2 * self.jump)
        bad = caught | (accused & (reading == old.suspect) & (dead | faulted))
        jitter = torch.lerp(old.jitter, self._jitters(step, old.step).float(), 1 / CHANGES)
        is_finer = (old.grain == 0) | ((step != 0) & (step.abs() < old.grain))
        record = old._replace(
            last=reading,
            step=step,
            grain=torch.where(is_finer, step.abs(), old.grain),
            believed=torch.where(valid & (faulted | ~bad), reading, old.believed),
            accused=(caught | accused).float(),
            suspect=torch.where(caught, reading, old.suspect),
            jitter=torch.where(step == 0, old.jitter, jitter),
            equal=equal,
            overdue=overdue,
            due=old.due * self._each_pair(same),
        )
        return bad, stuck, record

    def expect(
        self, action: Tensor, known: Tensor, set_points: Tensor | None, valid: Flag, old: Record
    ) -> Record:
        """Work out what the action and the `known` disturbances will do. There are no set points
        while something else is in control."""
        aim = before = self._effect(action, known)
        rest = torch.cat([action - self.usual, known], -1) @ self.gain @ self.total
        far, error = (rest - self.settles * old.last).abs() > self.far, 0 * old.last
        far = far & ((action - self.safe).abs().sum(-1, True) > 0)
        if set_points is not None:
            # Else a sensor that is stuck from the start, at full power, would owe no change.
            off = self._effect(self.safe.expand_as(action), known)
            before = torch.lerp(aim, off, self._each_pair(far))
            if len(self.tracked):
                error = (set_points - old.last @ self.tracked.T) @ self.tracked
        before = torch.lerp(before, old.effect, self._each_pair(old.started > 0))
        speed = self.speed * (1 + (HURRY - 1) * self._each_pair(old.equal > 0))
        # A clean reading that goes the other way shows a load, which may use up what is to come.
        opposed = (old.step * ((aim - before) @ self.total) < 0) & (old.jitter < NOISY)
        speed = speed + self._each_pair(opposed) / 2
        move = speed.clamp(max=1.0) * (aim - before) * valid
        return old._replace(
            started=torch.maximum(old.started, valid.float()),
            overdue=(old.overdue + 1) * self._is_due(old.due + move, error, far, old.grain),
            effect=before + move,
            due=old.due + move,
        )

    def _is_due(
        self, due: Float[Tensor, "row pair"], error: Readings, far: Flags, grain: Readings
    ) -> Flags:
        """So rough a model expects some change of a rig that has just arrived. Then the error is
        small, and an integrator's action is near its usual one."""
        net, visible = due @ self.total, torch.maximum(self.visible, GRAINS * grain)
        # Where inputs work against each other, what is left over may be the model's error.
        size = (2 * net.abs() - due.abs() @ self.total) / visible
        pull = (2 * (torch.where(net > 0, error, -error) - grain) / visible).clamp(1 / CLOSE, 1.0)
        return size * torch.lerp(far.float(), pull, self.settles) > 1

    def _effect(self, action: Tensor, disturbance: Tensor) -> Float[Tensor, "row pair"]:
        inputs = torch.cat([action, disturbance], -1)
        return ((inputs - self.dead_zone).relu() - (-inputs - self.dead_zone).relu()) @ self.gain

    def _each_pair(self, flags: Flags) -> Float[Tensor, "row pair"]:
        return flags.float() @ self.total.T

    def _jitters(self, step: Readings, earlier: Readings) -> Flags:
        """A turn of the noise's size, through three values: rounding flickers between two."""
        small = torch.maximum(step.abs(), earlier.abs()) < 4 * self.noise
        turned = step * earlier < -self.noise.square() / 4
        return small & turned & ((step + earlier).abs() > self.noise / 4)
