"""One round of `train` for each method: take some real steps, then learn from them."""

import copy
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int

from modelgrad.agent import Agent
from modelgrad.compute.optimizer import Adam
from modelgrad.compute.runtime import Random
from modelgrad.controllers import cem, reinforce
from modelgrad.controllers.acting import PolicyActor
from modelgrad.controllers.curiosity import CuriousWorld, nothing_found
from modelgrad.controllers.forecast import imagined_returns
from modelgrad.controllers.methods import new_critic, new_learner, new_policy
from modelgrad.controllers.world import World
from modelgrad.data.collecting import Actor, Collector
from modelgrad.data.exploration import RandomActor
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scaling
from modelgrad.models.fitting import Fitter
from modelgrad.models.selection import default_width, history_helps, may_hide_state, new_fitter
from modelgrad.settings import TrainSettings

FIRST_STEPS, ROUND_STEPS, GROWTH, LONGEST_ROUND = 50, 50, 0.15, 500
MODEL_UPDATES, POLICY_UPDATES = 300, 150
PERSISTENCE = 0.5
FORECAST_STEPS = 20
# Methods that score whole episodes cut one that the environment never ends.
LONGEST_EPISODE = 1000


class Rounds(Protocol):
    def run(self, steps_left: int) -> dict[str, Any]:
        """Take at most this many steps and learn. Returns figures for the metrics."""

    def agent(self) -> Agent:
        """What has been learned so far, as a copy."""


class ModelRounds:
    """Collect with the policy, refit the model, and improve the policy inside it."""

    def __init__(
        self, collector: Collector, settings: TrainSettings, random: Random, earlier: Agent | None
    ) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        self._explorer = RandomActor(collector.envs[0].action_space, random.numpy, correlated=True)
        self._latest, self._next_check = earlier, 150
        self._curious = None
        if earlier and earlier.model:
            self._adopt(Fitter(earlier.model.snapshot(), random))
            self.policy.load_state_dict(earlier.policy.state_dict())
            if self.critic and earlier.critic:
                self.critic.load_state_dict(earlier.critic.state_dict())

    def run(self, steps_left: int) -> dict[str, Any]:
        journal, settings, acted = self.collector.journal, self.settings, self._latest
        steps = min(max(ROUND_STEPS, int(GROWTH * journal.steps)), LONGEST_ROUND)
        steps = steps_left if steps_left < 1.5 * steps else steps
        actor = self._actor()
        self.collector.run(actor, steps)
        data = journal.data()
        if acted:
            self.fitter.take(data)
        else:
            self._adopt(
                new_fitter(
                    data, "mlp" if settings.kind == "auto" else settings.kind, settings, self.random
                )
            )
        self.fitter.learn(MODEL_UPDATES, fresh=steps)
        self._consider_history()
        self.world.take(self.fitter.replay)
        self.policy.change.copy_(self.fitter.model.dynamics.change)
        self.learner.learn(POLICY_UPDATES, lambda *_, **__: None)
        model = self.fitter.model.snapshot()
        policy, critic = (each and copy.deepcopy(each).cpu() for each in (self.policy, self.critic))
        self._latest = Agent(policy, model.scaling, data, model, critic, vars(settings))
        record = {"model_error": model.metrics[-1]["state_train"]}
        if acted and isinstance(actor, PolicyActor) and actor.policy is acted.controller:
            record |= self._forecast(acted, steps)
        return record

    def agent(self) -> Agent:
        assert self._latest
        return self._latest

    def _adopt(self, fitter: Fitter) -> None:
        model, settings, random = fitter.model, self.settings, self.random
        self.fitter, self.world = fitter, World(model, fitter.replay)
        self.policy = new_policy(
            model.signals, settings, model.architecture.width, model.architecture.history, random
        )
        self.critic = new_critic(self.world, settings, random)
        self.learner = new_learner(self.world, self.policy, self.critic, settings, random)
        self._curious = None

    def _actor(self) -> Actor:
        if self._latest is None:
            return self._explorer
        agent, policy = self._latest, self._latest.controller
        if nothing_found(agent.data, agent.scaling):
            policy = self._curious_policy()
        actor = PolicyActor(policy, agent.scaling, 1, self.random.numpy, PERSISTENCE)
        for episode in self.collector.running.values():
            past = self.fitter.replay.window(agent.data.last_rows[-1:], policy.history, 0)
            actor.take_over(episode.number, past.between(None, -1))
        return actor

    def _curious_policy(self):
        model, settings, random = self.fitter.model, self.settings, self.random
        if self._curious is None:
            world = CuriousWorld(model, self.fitter.replay)
            policy = new_policy(
                model.signals,
                settings,
                model.architecture.width,
                model.architecture.history,
                random,
            )
            self._curious = (
                world,
                policy,
                new_learner(world, policy, new_critic(world, settings, random), settings, random),
            )
        world, policy, learner = self._curious
        world.take(self.fitter.replay)
        policy.change.copy_(model.dynamics.change)
        learner.learn(POLICY_UPDATES, lambda *_, **__: None)
        return copy.deepcopy(policy).cpu()

    def _consider_history(self) -> None:
        """Each time that the data has doubled, see whether the observation hides some state."""
        plain = self.fitter.model
        if (
            self.settings.kind != "auto"
            or plain.kind != "mlp"
            or plain.data.steps < self._next_check
        ):
            return
        self._next_check = 2 * plain.data.steps
        if may_hide_state(plain):
            recurrent = new_fitter(plain.data, "rnn", self.settings, self.random)
            recurrent.learn(2 * MODEL_UPDATES)
            if history_helps(plain, recurrent.model):
                self._adopt(recurrent)

    def _forecast(self, acted: Agent, steps: int) -> dict[str, list[float]]:
        """What the last model expected of short stretches of this round, and what they earned."""
        data = self.fitter.model.data
        assert acted.model and data.rewards is not None
        replay = Replay(data, acted.scaling, self.fitter.replay.holders)
        rows = replay.step_rows[-steps::FORECAST_STEPS]
        ends = np.minimum(rows + FORECAST_STEPS, replay.last_rows[rows])
        whole = (ends - rows == FORECAST_STEPS) | np.isin(ends, data.last_rows[data.terminated])
        if not whole.any():
            return {}
        forecast = imagined_returns(
            acted.model, acted.policy, replay, rows[whole], FORECAST_STEPS, True
        )
        real = [
            float(data.rewards[row:end].sum())
            for row, end in zip(rows[whole], ends[whole], strict=True)
        ]
        return {"imagined": forecast.tolist(), "real": real}


class DirectRounds:
    """What `cem` and `reinforce` share: a small policy, learned on the real environment alone."""

    def __init__(
        self, collector: Collector, settings: TrainSettings, random: Random, earlier: Agent | None
    ) -> None:
        self.collector, self.settings, self.random = collector, settings, random
        signals = collector.journal.signals
        self.policy = new_policy(signals, settings, default_width(signals), 0, random)
        self.scaling = earlier and earlier.scaling
        if earlier:
            self.policy.load_state_dict(earlier.policy.state_dict())

    def run(self, steps_left: int) -> dict[str, Any]:
        journal = self.collector.journal
        if self.scaling is None:
            # The first steps only show how large the states and rewards are.
            space = self.collector.envs[0].action_space
            self.collector.run(
                RandomActor(space, self.random.numpy, False), min(steps_left, 500), episodes=4
            )
        else:
            self._improve(self.scaling, steps_left)
        self.collector.running.clear()
        self.data = journal.data()
        self.scaling = self.scaling.updated(self.data) if self.scaling else Scaling.of(self.data)
        return {}

    def agent(self) -> Agent:
        assert self.scaling
        return Agent(
            copy.deepcopy(self.policy), self.scaling, self.data, None, None, vars(self.settings)
        )

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        raise NotImplementedError

    def _play(
        self, actor: Actor, episodes: int, steps_left: int
    ) -> Float[torch.Tensor, " row"] | None:
        """Each row's return, or None if the steps ran out first."""
        before = len(self.collector.finished)
        self.collector.run(actor, steps_left, episodes, LONGEST_EPISODE)
        finished = sorted(self.collector.finished[before:], key=lambda each: each.number % episodes)
        return (
            torch.tensor([e.total_reward for e in finished]) if len(finished) == episodes else None
        )


class CemRounds(DirectRounds):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._search = cem.WeightSearch(self.policy, self.random)

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        self._search.draw()
        actor = PolicyActor(self._search.crowd, scaling, cem.POPULATION)
        if (returns := self._play(actor, cem.POPULATION, steps_left)) is not None:
            self._search.tell(returns, left=steps_left / (self.settings.steps or 1))


class ReinforceRounds(DirectRounds):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._optimizer = Adam(self.policy.parameters())

    def _improve(self, scaling: Scaling, steps_left: int) -> None:
        actor = PolicyActor(self.policy, scaling, reinforce.GROUP, self.random.numpy)
        noises: dict[int, list[np.ndarray]] = {}

        def act(states: np.ndarray, episodes: Int[np.ndarray, " env"]) -> np.ndarray:
            actions = actor(states, episodes)
            for episode in episodes.tolist():
                noises.setdefault(episode, []).append(actor.noise[episode % reinforce.GROUP].copy())
            return actions

        if self._play(act, reinforce.GROUP, steps_left) is None:
            return
        data = self.collector.journal.data()
        noise = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(np.array(noises[n])) for n in sorted(noises)]
        )
        replay = Replay(data, scaling, np.full(len(data.states), -1))
        steps = replay.window(data.first_rows[-reinforce.GROUP :], 0, len(noise) - 1)
        outputs = self.policy.network(steps.states)
        chosen = self.policy.head.log_probability(outputs, noise) * steps.valid
        rewards = (
            torch.from_numpy(scaling.rewards.restore(steps.rewards.numpy())).float() * steps.valid
        )
        size = rewards.abs().max().clamp(min=1e-30)
        objective = reinforce.surrogate(
            chosen[..., 0], rewards[..., 0] / size, self.settings.baseline
        )
        self._optimizer.descend(-objective, reinforce.RATE)
