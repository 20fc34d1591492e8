"""Which part of the model is weak, for when a controller falls short."""

from typing import NamedTuple

import numpy as np
import torch

from modelgrad.analysis.evidence import Evidence, forecasts
from modelgrad.analysis.verdict import TOLERANCE, Trust
from modelgrad.models.ensemble import Ensemble
from modelgrad.models.free_run import MOST_ROWS, held_out_rows
from modelgrad.wording import count, number

# The share of the rounds that counts as the latest.
LATEST = 0.25
# Raised this often in a step, a false end cuts most rollouts of an episode short.
FALSE_ENDS = 0.02
FEWEST_ENDS = 10
CRITIC_MISS = 0.5


class Finding(NamedTuple):
    part: str
    # None where there is too little to judge by.
    sound: bool | None
    evidence: str
    remedy: str


def diagnose(run: Evidence) -> list[Finding]:
    # A controller with an objective of its own does not use the learned reward.
    own_objective = run.settings.get("track") or run.settings.get("reward")
    if not (run.model and run.trust and run.policy) or run.data.rewards is None or own_objective:
        return []
    model = run.model
    checks = [_states(run.trust), _reward(run, model), _ends(model)]
    checks += [_critic(run), _forecast(run, model)]
    return [finding for finding in checks if finding]


def _states(trust: Trust) -> Finding:
    return Finding(
        "State model",
        trust.holds_for >= trust.needed,
        f"It holds for {count(trust.holds_for, 'step')}, and control needs about {trust.needed}.",
        "The state model is weak. Take more real steps; if that does not help, try a wider model, "
        "or the kind rnn in case the observation hides part of the state.",
    )


def _reward(run: Evidence, model: Ensemble) -> Finding:
    if not model.reward_varies:
        return Finding(
            "Reward model",
            model.terminates,
            "Every step so far earned the same, so only the end of an episode tells good from bad."
            + ("" if model.terminates else " No episode has ended that way."),
            "The data holds nothing to learn from. Explore for more steps, or add a reward for "
            "coming closer to the goal.",
        )
    real, predicted = run.reward_pairs
    error = float(np.sqrt(((predicted - real) ** 2).mean()) / model.scaling.rewards.unit[0])
    return Finding(
        "Reward model",
        error <= TOLERANCE,
        f"The held-out error is {_percent(error)} of the reward's spread.",
        "The reward model is weak. Rare or noisy rewards need more real steps, and so does one "
        "that depends on something that the observation leaves out.",
    )


@torch.no_grad()
def _ends(model: Ensemble) -> Finding | None:
    if not model.terminates:
        return None
    replay, members = model.replay(), model.architecture.members
    rows = held_out_rows(replay, MOST_ROWS)
    window = replay.window(rows, 0, 1)
    chances = model.outcomes.end_chance(window.repeated(members).states[1:]).view(members, -1)
    called = chances.numpy()[replay.holders[rows], np.arange(len(rows))] > 0.5
    ended = window.ends[0, :, 0].numpy() > 0
    found, false = int((called & ended).sum()), int((called & ~ended).sum())
    sound = bool(found >= ended.sum() / 2) if ended.sum() >= FEWEST_ENDS else None
    return Finding(
        "Termination model",
        false <= FALSE_ENDS * len(rows) and sound,
        f"It finds {found} of {count(int(ended.sum()), 'held-out end')}, and wrongly ends {false} "
        f"of {count(int((~ended).sum()), 'other step')}."
        + (" That is too few ends to judge by." if sound is None else ""),
        "The termination model is weak, so the controller is unsure where an episode ends. It "
        "learns from real ends: take more steps.",
    )


def _critic(run: Evidence) -> Finding | None:
    errors = [each["critic_error"] for each in run.records("round") if each.get("critic_error")]
    if not errors:
        return None
    missed = float(np.median(errors[int((1 - LATEST) * len(errors)) :]))
    return Finding(
        "Critic",
        missed <= CRITIC_MISS,
        f"In the latest rounds it missed {_percent(missed)} of the imagined returns' variance.",
        "The critic is weak, or the returns are mostly chance, so the controller misjudges what "
        "comes after a rollout. Imagine a longer horizon, or try wider networks.",
    )


def _forecast(run: Evidence, model: Ensemble) -> Finding:
    tests, rounds = run.records("test", "imagined")[-1:], run.records("round", "imagined")
    records = tests or rounds[int((1 - LATEST) * len(rounds)) :]
    if not records or not forecasts(records).size:
        return Finding("Imagined return", None, "No real test yet: run evaluate.", "")
    real, imagined = forecasts(records).mean(1)
    # A return near 0 is no yardstick, so the gap is also set against how much returns vary.
    spread = max(forecasts(tests or rounds)[0].std(), model.scaling.rewards.unit[0])
    allowed = TOLERANCE * max(abs(real), spread)
    return Finding(
        "Imagined return",
        bool(abs(imagined - real) <= allowed),
        f"In {'the test' if tests else 'short stretches of the latest rounds'}, the model "
        f"expected {number(imagined)} on average and the controller earned {number(real)}. "
        f"A gap of up to {number(allowed)} counts as sound.",
        "The model promises more than the real system gives: the controller is exploiting its "
        "errors. Collect more steps with this controller, or imagine a shorter horizon."
        if imagined > real
        else "The model expects less than the real system gives, so it is inexact where this "
        "controller goes. That does less harm than the reverse, and more real steps help.",
    )


def _percent(share: float) -> str:
    if not np.isfinite(share):
        return "an unbounded share"
    return "under 0.1%" if share < 0.001 else f"{number(round(100 * share, 1))}%"
