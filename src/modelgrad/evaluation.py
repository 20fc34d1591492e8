"""`evaluate`: the test in the real environment."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from modelgrad.agent import Agent
from modelgrad.analysis.episodes import episodes_of
from modelgrad.analysis.forecast import imagined_returns
from modelgrad.analysis.limits import approaches
from modelgrad.analysis.verdict import Verdict
from modelgrad.compute.runtime import default_dtype, learning
from modelgrad.controllers.acting import PolicyActor
from modelgrad.data.collector import collector_for
from modelgrad.data.journal import Journal
from modelgrad.data.replay import Replay
from modelgrad.data.signals import Signals
from modelgrad.data.trajectories import Trajectories
from modelgrad.envs.interface import Environment, Interface, opened
from modelgrad.errors import InputError
from modelgrad.progress import progress
from modelgrad.settings import EvaluateSettings
from modelgrad.storage import PathLike
from modelgrad.video import filming, rendering

COPIES = 20


@dataclass(frozen=True)
class Evaluation:
    data: Trajectories
    # The verdict on the agent, with this test taken into account.
    trust: Verdict

    def _repr_html_(self) -> str:
        from modelgrad.report.notebook import test_summary

        return test_summary(self.returns, self.trust)

    def __repr__(self) -> str:
        return (
            f"Mean return {self.mean_return:.6g} (deviation {self.std_return:.3g}) "
            f"over {len(self.returns)} episodes"
        )

    @property
    def returns(self) -> Float[np.ndarray, " episode"]:
        return self.data.returns

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())


def evaluate(
    agent: Agent, env: Environment | None = None, *, video: PathLike | None = None, **options: Any
) -> Evaluation:
    """Run the deterministic controller, by default in the environment that its data came from.

    The result joins the agent's metrics, and decides its verdict.
    `video` is an .mp4 or .gif file for the first episode. Options: see `EvaluateSettings`.
    """
    settings = EvaluateSettings.of(options)
    if not isinstance(agent, Agent):
        raise InputError(
            f"evaluate takes an agent, not a {type(agent).__name__}. Run control first."
        )
    known = agent.data.signals.interface
    env, kwargs = _environment(known, env, settings)
    wrappers = known.wrappers if known and env == known.id else ()
    # A planner's time grows with every row, whether or not an episode still runs in it.
    copies = 1 if agent.method == "mpc" else min(COPIES, settings.episodes)
    kwargs = rendering(env, kwargs) if video else kwargs
    context = partial(default_dtype, torch.get_default_dtype())
    with opened(env, kwargs, copies, wrappers) as (envs, interface), ExitStack() as stack:
        stack.enter_context(learning(agent.settings.get("eager", False)))
        _check_fit(agent, interface)
        if video and isinstance(envs, list):
            envs = [stack.enter_context(filming(envs[0], video)), *envs[1:]]
        journal, safe = Journal(Signals.of(interface)), agent.guarded.safe.numpy()
        collector = collector_for(
            envs,
            journal,
            0,
            safe,
            reset_seed=lambda number: settings.seed + number,
            context=context,
        )
        actor = PolicyActor(agent.controller, agent.scaling, collector.size)
        with progress("Testing", settings.episodes, "episodes") as show:
            while left := settings.episodes - journal.episodes:
                collector.run(actor, episodes=min(left, collector.size), longest=settings.max_steps)
                show(journal.episodes, last_return=collector.finished[-1].total_reward)
        data = journal.data()
        record = _test_record(agent, data)
    if not _is_variant(known, env, settings):
        successes = {each.number: each.success for each in collector.finished}
        played = enumerate(episodes_of(data))
        record["episodes"] = [list(each._replace(success=successes[n])) for n, each in played]
    agent.add_test(record)
    return Evaluation(data, agent.trust)


def _is_variant(known: Interface | None, env: Environment, settings: EvaluateSettings) -> bool:
    """Whether this is plainly another task, whose returns say nothing beside the data's."""
    if not (known and known.id and isinstance(env, str)):
        return False
    given = settings.env_kwargs or {}
    changed = any(repr(value) != repr(known.kwargs.get(name)) for name, value in given.items())
    return changed or env.split(":")[-1] != known.id.split(":")[-1]


def _test_record(agent: Agent, data: Trajectories) -> dict[str, Any]:
    """A line for the agent's metrics: each real return, and the model's forecast of it."""
    record: dict[str, Any] = {"stage": "test", "real": data.returns.tolist()}
    if agent.policy.layout.native and "steps" in agent.settings:
        record["approaches"] = approaches(data, agent.settings)
    if agent.model and agent.policy.layout.native:
        replay = Replay(data, agent.model.scaling, np.full(len(data.states), -1))
        steps = int(data.lengths.max()) - 1
        forecast = imagined_returns(
            agent.model.ensemble, agent.policy, replay, data.first_rows, steps, False
        )
        record["imagined"] = forecast.tolist()
    if data.signals.env_id == "modelgrad/PointMass-v0":
        record["paths"] = [data.states[rows].round(4).tolist() for rows in data.episodes()[:20]]
    return record


def _environment(
    known: Interface | None, env: Environment | None, settings: EvaluateSettings
) -> tuple[Environment, Any]:
    if env is not None and not (known and env == known.id):
        return env, settings.env_kwargs
    if known is None or known.id is None:
        raise InputError("This agent's data names no environment. Give one to test in, as env.")
    if env is None and ":" in known.id:
        raise InputError(
            f"Making {known.id!r} imports a module, which a saved run may not do unasked. "
            "If you trust it, give that id as env."
        )
    return known.id, {**known.kwargs, **(settings.env_kwargs or {})}


def _check_fit(agent: Agent, given: Interface) -> None:
    own, theirs = agent.data.signals, Signals.of(given)
    inputs, needed = agent.policy.layout.names, (len(own.actions), own.one_hot("actions"))
    if len(inputs) != len(theirs.states) or needed != (
        len(theirs.actions),
        theirs.one_hot("actions"),
    ):
        acts = own.action_space if own.interface else ", ".join(own.actions)
        raise InputError(
            f"The agent reads {len(inputs)} numbers ({', '.join(inputs[:20])}) and gives {acts}, "
            f"but this environment has the spaces {given.observation_space} and "
            f"{given.action_space}."
        )
    if own.interface and not np.allclose(_action_ranges(own), _action_ranges(theirs)):
        raise InputError(
            f"The agent acts in {own.action_space}, but this environment takes "
            f"{given.action_space}. Wrap it as it was wrapped when the data was taken."
        )


def _action_ranges(signals: Signals) -> list[tuple[float, float]]:
    return [(each.low, each.high) for each in signals.columns("actions")]
