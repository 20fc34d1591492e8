"""The verdict on an environment's controller: its real episodes against the random ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from modelgrad.analysis.evidence import Record
from modelgrad.analysis.limits import care_findings
from modelgrad.analysis.verdict import Verdict
from modelgrad.data.trajectories import Trajectories
from modelgrad.recipe import RECIPE
from modelgrad.wording import count, number

# The share of failed episodes above which a controller needs caution, and is unusable.
SOME_FAIL, MOST_FAIL = 0.1, 0.8
# A good controller goes this share of the way from random's return to the best in sight.
HEADWAY = 0.5
# The share of the steps whose episodes speak for the latest policy.
LATEST = 0.5
# Exploration spoils episodes, so it takes this many of training's to condemn a controller.
CONDEMNING = 20
# A cost that this share of the random steps had exactly is the task's price for a step.
PRICED = 0.1

UNTRIED = "No real episode has shown yet what this controller does."
TEST = "Test it with evaluate."
GO_ON = (
    "Train it for more steps, with resume. If that does not help, check that the reward leads "
    "toward the goal, and that a failure costs more than going on."
)


class Episode(NamedTuple):
    total: float
    steps: int
    terminated: bool
    # The last reward, and the best of those that did not end the episode.
    last: float
    best: float
    # What the environment said in `is_success`, if anything.
    success: bool | None = None

    @classmethod
    def of(cls, rewards: Float[np.ndarray, " step"], terminated: bool) -> Self:
        best = rewards[: max(len(rewards) - terminated, 1)].max()
        return cls(float(rewards.sum()), len(rewards), terminated, float(rewards[-1]), float(best))


def episodes_of(data: Trajectories) -> list[Episode]:
    assert data.rewards is not None
    pairs = zip(data.episodes(), data.terminated.tolist(), strict=True)
    return [Episode.of(data.rewards[rows][:-1], terminated) for rows, terminated in pairs]


class Chance:
    """What random actions achieved, in the first `steps` of each of the data's first episodes."""

    def __init__(
        self, data: Trajectories, steps: Int[np.ndarray, " episode"], guided: bool
    ) -> None:
        """If `guided`, those steps were not random: they were near a start, or followed data."""
        self.guided = guided
        assert data.rewards is not None
        self.everything = episodes_of(data)
        self.longest = max(each.steps for each in self.everything)
        # A data set's episodes may be an expert's, which it is no flaw to fall short of.
        self.is_random = not (data.signals.interface and data.signals.interface.dataset)
        whole = zip(self.everything, steps, strict=False)
        self.episodes = [
            e for e, n in whole if n == e.steps and (e.terminated or n == self.longest)
        ]
        rows = np.hstack([f + np.arange(n) for f, n in zip(data.first_rows, steps, strict=False)])
        endings = data.last_rows[data.terminated] - 1
        going_on = np.setdiff1d(rows, endings)
        self.rewards = data.rewards[going_on if len(going_on) else rows]
        self.ideal = np.quantile(data.rewards[np.setdiff1d(data.step_rows, endings[1:])], 0.99)
        self.best_end = max((e.last for e in self.everything if e.terminated), default=None)
        # An environment may report its time limit as an end.
        lengths = [each.steps for each in self.everything if each.terminated]
        self.timed = self.longest > 1 and lengths.count(self.longest) > max(len(lengths) / 2, 1)

    def returns(self, played: Sequence[Episode]) -> Float[np.ndarray, " episode"]:
        """Where no random episode ended, their steps stand for as many as the controller had."""
        if any(each.terminated for each in self.episodes) and not self.timed:
            return np.array([each.total for each in self.episodes])
        steps = np.mean([max(each.steps, each.terminated * self.longest) for each in played])
        rates = [each.total / each.steps for each in self.episodes] or [self.rewards.mean()]
        return steps * np.array(rates)

    def failed(self, episode: Episode) -> bool:
        if episode.success is not None:
            return not episode.success
        return self.crashed(episode) or self.stalled(episode)

    def crashed(self, episode: Episode) -> bool:
        """An end is an arrival if its reward stands out, or is the fixed price of a step."""
        if not episode.terminated or (self.timed and episode.steps == self.longest):
            return False
        if (usual := np.median(self.rewards)) >= 0:
            return bool(episode.last <= 2 * (usual > 0) * max(episode.best, self.rewards.max()))
        is_price = episode.last >= episode.best and self._is_price(episode.last)
        return bool(episode.last < usual / 4 and not is_price)

    def stalled(self, episode: Episode) -> bool:
        """Whether it only ever paid the fixed price of a step, in a task that it should end."""
        worth_ending = self.best_end is None or self.best_end >= episode.best
        return self._is_price(episode.best) and not episode.terminated and worth_ending

    def _is_price(self, reward: float) -> bool:
        return bool(reward < 0 and (self.rewards == reward).mean() > PRICED)


def episode_verdict(
    data: Trajectories, metrics: Sequence[Record], settings: Mapping[str, Any], trained: bool
) -> Verdict:
    """By the latest test, or else by training's latest episodes. `trained` is whether the data
    came from `train`, and so is random only at first."""
    rounds = [each for each in metrics if each["stage"] == "round"]
    guided = bool(
        {"start", "data"} & {*settings.get("given", ())}
        or ("steps" in settings and settings.get("limits"))
    )
    if not data.steps:
        return Verdict("caution", (UNTRIED,), experiment=TEST)
    chance, test = Chance(data, _random_steps(data, rounds, trained), guided), _latest_test(metrics)
    played = [Episode(*each) for each in test["episodes"]] if test else []
    broken, helped, kept = care_findings(data, metrics, settings, test)
    if not (tested := bool(played)):
        played = _latest(chance, rounds)
    if data.rewards is not None and all(map(chance.stalled, played or chance.everything)):
        where = "In the test" if tested else "In training"
        reason = f"{where} it never arrived: each step had its cost, and no episode reached an end."
        if tested or all(map(chance.stalled, chance.everything)):
            return Verdict("unusable", (reason,), experiment=GO_ON)
    if not played:
        return Verdict("caution", (UNTRIED, *helped, *kept), experiment=TEST)

    flaws, doubts, facts = _findings(chance, played, tested, settings)
    flaws, doubts, facts = broken + flaws, helped + doubts, facts + kept
    if flaws and (tested or len(played) >= CONDEMNING):
        return Verdict("unusable", (*flaws, *doubts, *facts), experiment=GO_ON)
    if flaws or doubts:
        return Verdict("caution", (*flaws, *doubts, *facts), experiment=GO_ON if tested else TEST)
    return Verdict("good", tuple(facts), experiment="" if tested else TEST)


def _findings(
    chance: Chance, played: Sequence[Episode], tested: bool, settings: Mapping[str, Any]
) -> tuple[list[str], list[str], list[str]]:
    """Sentences: those that make it unusable, those that call for caution, and the others."""
    flaws, doubts, facts = found = list[str](), list[str](), list[str]()
    which = count(len(played), "test episode" if tested else "late training episode")
    reported, failed = played[0].success is not None, sum(map(chance.failed, played))
    steps = np.mean([each.steps for each in played])
    if failed or reported:
        how = "did not report is_success" if reported else "ended in a failure or never arrived"
        # Under exploration, a controller that lasts far longer than chance may yet be sound.
        lasting = steps > 2 * np.mean([each.steps for each in chance.episodes] or [0])
        most = failed > MOST_FAIL * len(played) and (tested or not lasting)
        # An end that chance never meets may be a goal that pays nothing extra.
        if most and not reported and not any(map(chance.failed, chance.episodes)):
            how += ". If such an end is the goal, have the environment report is_success"
            most = False
        kind = flaws if most else doubts if failed > SOME_FAIL * len(played) else facts
        kind.append(f"{failed:,} of {which} {how}." if failed else f"All {which} succeeded.")
    if settings.get("reward") or "reward" in settings.get("given", ()):
        doubts.append("It was trained for a reward of your own, which no return here measures.")
        return found

    own, random = np.array([each.total for each in played]), chance.returns(played)
    gain, room = own.mean() - random.mean(), chance.ideal * steps - random.mean()
    error = np.sqrt(own.var() / len(own) + random.var() / len(random))
    compared = (
        f"The mean return of {which} is {number(own.mean())}, against {number(random.mean())} "
        + (
            "in the first round"
            if chance.guided
            else "for random actions"
            if chance.is_random
            else "in the data set"
        )
    )
    if chance.guided:
        (doubts if gain < -2 * error - 1e-9 else facts).append(f"{compared}.")
    elif reported and failed <= SOME_FAIL * len(played):
        facts.append(f"{compared}.")
    elif gain <= 1e-9 * abs(random.mean()):
        (flaws if chance.is_random else doubts).append(f"{compared}: no better.")
    elif gain < 2 * error:
        doubts.append(f"{compared}, which may be luck.")
    elif gain < HEADWAY * room:
        doubts.append(
            f"{compared}. At the best rewards seen it would be {number(chance.ideal * steps)}."
        )
    else:
        facts.append(f"{compared}.")
    return found


def _random_steps(
    data: Trajectories, rounds: Sequence[Record], trained: bool
) -> Int[np.ndarray, " episode"]:
    """How many of each episode's steps belong to the first round, which is always random."""
    for record in (each for each in rounds if each.get("lengths")):
        return np.array(record["lengths"])
    total = rounds[0]["steps"] if rounds else RECIPE.rounds.shortest if trained else data.steps
    steps = np.diff((data.lengths - 1).cumsum().clip(max=total), prepend=0)
    return steps[steps > 0]


def _latest_test(metrics: Sequence[Record]) -> Record | None:
    """Unless the controller has learned more since."""
    for record in reversed(metrics):
        if record["stage"] == "round":
            break
        if record["stage"] == "test" and "episodes" in record:
            return record
    return None


def _latest(chance: Chance, rounds: Sequence[Record]) -> list[Episode]:
    """Training's last episodes. One that is still going on counts once it outlasts the others."""
    if len(rounds) < 2:
        return []
    episodes = chance.everything
    successes = {int(n): flag for each in rounds for n, flag in each.get("successes", ())}
    idle = {n for each in rounds for n in each.get("idle", ())}
    ends = np.cumsum([each.steps for each in episodes])
    late = np.flatnonzero(ends > max((1 - LATEST) * ends[-1], rounds[0]["steps"]))
    played = [
        episodes[n]._replace(success=successes.get(n)) for n in late.tolist() if n not in idle
    ]
    if successes or not played:
        return [each for each in played if each.success is not None]
    usual = np.median([each.steps for each in played])
    return [each for each in played if each.terminated or each.steps >= usual]
