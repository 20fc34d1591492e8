"""What `train` changes as it observes a task: sizes, units, the discount, goals and ends."""

import copy
from dataclasses import replace
from unittest.mock import MagicMock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from made_up import Slider

import modelgrad as mg
from modelgrad.compute.network import Network
from modelgrad.compute.runtime import Random, learning
from modelgrad.controllers.critic import Critic
from modelgrad.controllers.discount import discount_for
from modelgrad.controllers.methods import resolved, task_return
from modelgrad.controllers.objective import Return
from modelgrad.controllers.relay import Relay
from modelgrad.controllers.world import World, imagine
from modelgrad.data.goals import Goals, Relabelled
from modelgrad.data.replay import Replay
from modelgrad.data.scaling import Scale, Scaling
from modelgrad.models.selection import architecture_for, new_fitter
from modelgrad.recipe import RECIPE
from modelgrad.settings import FitSettings, TrainSettings
from modelgrad.training import actor_critic, modelling
from modelgrad.training.actor_critic import ActorCritic
from modelgrad.training.exploring import nothing_found

PLANE = Box(-2, 2, (2,), np.float64)


class Reach(gymnasium.Env):
    """A point pays 1 for each step until it is within 0.15 of its goal."""

    observation_space, action_space = (
        Dict(achieved_goal=PLANE, desired_goal=PLANE),
        Box(-1, 1, (2,)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.age = self.np_random.uniform(-1, 1, (2, 2)), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.15)

    def step(self, action):
        self.place, self.age = (self.place + 0.15 * action).clip(-2, 2), self.age + 1
        reward = self.compute_reward(self.place, self.goal, {})
        seen = {"achieved_goal": self.place, "desired_goal": self.goal}
        return seen, reward, False, self.age == 30, {"is_success": reward == 0}


class Cliff(Slider):
    """Each step costs about 1, and passing 0.9 ends the episode with this reward."""

    def __init__(self, last):
        super().__init__()
        self.last = last

    def step(self, action):
        self.x, self.steps = action.copy(), self.steps + 1
        fell = bool(action[0] > 0.9)
        return self.x, self.last if fell else -1 + 0.2 * action[0], fell, self.steps == 20, {}


def replay_of(data):
    return Replay(data, Scaling.of(data), np.full(len(data.states), -1))


def test_a_relabelled_step_pays_what_the_environment_would_have():
    data, goals = mg.collect(env := Reach(), steps=300), Goals.of(env)
    scaling, rows = Scaling.of(data), np.tile(data.step_rows, (2, 1))
    replay = Relabelled(replay_of(data), scaling, goals, np.random.default_rng(0))
    for window in map(replay.unpack, replay.batches(rows, 0, 1)):
        before, after = scaling.states.restore(window.states.numpy())
        paid = scaling.rewards.restore(window.rewards[0].numpy())[:, 0]
        np.testing.assert_allclose(
            paid, env.compute_reward(after[:, :2], after[:, 2:], {}), atol=1e-5
        )
        np.testing.assert_allclose(before, np.c_[data.states[rows[0], :2], after[:, 2:]], atol=1e-5)
        assert (paid > -0.5).mean() > 0.05 + (data.rewards[rows[0]] == 0).mean()


def test_goals_are_relabelled_only_where_the_rule_explains_the_rewards():
    data, goals = mg.collect(Reach(), steps=90), Goals.of(Reach())
    assert goals.explain(data) and Goals.of(Slider()) is None
    assert not goals.explain(replace(data, rewards=3 * data.rewards))
    assert not goals._replace(compute_reward=lambda a, d, info: info["cost"]).explain(data)


def test_a_sparse_goal_is_learned():
    agent = mg.train(Reach(), steps=700)
    assert mg.evaluate(agent, Reach()).mean_return > -13


@pytest.mark.parametrize("rank", [0, 2])
def test_a_network_that_is_converted_gives_the_same_in_the_new_units(rank):
    generator, random = torch.Generator().manual_seed(0), np.random.default_rng(0)
    old, new = (Scale(random.normal(size=2), random.uniform(1, 2, 2)) for _ in range(2))
    before = Network([3, 8, 8, 3], generator, members=2, gated=True, rank=rank)
    before.linear.data.normal_(generator=generator)
    after, values = copy.deepcopy(before), random.normal(size=(6, 2))
    after.convert_inputs(*old.from_units(new))
    after.convert_outputs(*new.from_units(old))

    def answer(network, scale):
        outputs = network(torch.tensor(np.c_[scale.standardize(values), [1] * 6]).float()).detach()
        return np.c_[scale.restore(outputs[:, :2].numpy()), outputs[:, 2]]

    np.testing.assert_allclose(answer(after, new), answer(before, old), atol=1e-4)


def test_a_linear_path_of_low_rank_starts_as_a_map_of_that_rank():
    generator = torch.Generator().manual_seed(0)
    inputs, left, right = (torch.randn(*n, generator=generator) for n in ((99, 9), (9, 2), (2, 7)))
    network = Network([9, 4, 7], generator, gain=0.0, rank=2)
    network.start_linear(0, inputs, inputs @ left @ right, 1e-9)
    torch.testing.assert_close(network(inputs), inputs @ left @ right, atol=1e-4, rtol=0)


def test_a_critic_keeps_its_values_when_it_looks_further_and_never_looks_less_far():
    critic, carries = Critic(torch.Generator().manual_seed(0), 2, 8, 0.98), torch.ones(1, 3, 2)
    critic.allow(torch.tensor([-9.0, 9]))
    values = critic(carries)
    for discount in (0.995, 0.99):
        critic.look_further(discount)
    assert critic.discount == 0.995 and values.abs().min() > 0.01
    torch.testing.assert_close(critic(carries), values)


@pytest.mark.parametrize(
    ("length", "episodes", "slope", "ended", "discount"),
    [
        (200, 20, 9, False, 0.98),
        (500, 8, 9, False, 0.99),
        (1000, 4, 9, False, 0.995),
        (1000, 1, 9, False, 0.99),
        (50, 60, 9, True, 0.995),
        (1000, 4, -0.001, False, 0.999),
    ],
)
def test_the_discount_follows_the_episodes_and_fading_rewards(
    length, episodes, slope, ended, discount
):
    rows = np.arange((length + 1) * episodes)[:, None]
    data = replace(
        mg.collect(Slider(), steps=20),
        states=np.sin(rows),
        actions=0.0 * rows,
        disturbances=np.zeros((len(rows), 0)),
        rewards=slope * (rows[:, 0] % (length + 1)) + np.sin(rows[:, 0]),
        lengths=np.full(episodes, length + 1),
        terminated=np.full(episodes, ended),
    )
    assert discount_for(replay_of(data)) == discount


@pytest.mark.parametrize(("ends", "horizons"), [(False, [8, 16, 16]), (True, [8, 8, 16])])
def test_a_large_tasks_rollouts_lengthen_with_the_discount(monkeypatch, ends, horizons):
    data, seen = mg.collect(Slider(), steps=100), []
    data = replace(data, terminated=np.full(len(data.lengths), ends))
    with learning():
        shape = replace(architecture_for(data, "mlp", FitSettings()), depth=3)
        fitter = new_fitter(data, shape, Random(0))
        world = World(fitter.model, fitter.replay, Return(fitter.model))
        learner = ActorCritic(world, resolved(TrainSettings(), data.signals), Random(0))
        for wanted, ripeness in ((0.99, 0), (0.995, 0), (0.98, 0.1)):
            monkeypatch.setattr(actor_critic, "discount_for", lambda _, wanted=wanted: wanted)
            monkeypatch.setattr(ActorCritic, "ripeness", ripeness)
            learner.take(fitter)
            learner.learn(2)
            seen.append(learner.learner.hyper.horizon)
    assert (seen, learner.critic.discount) == (horizons, 0.995)


@pytest.mark.parametrize(("fresh", "share"), [(0, 0.01), (1000, 0.1)], ids=["fit", "train"])
def test_only_train_replays_a_rare_reward_more(monkeypatch, fresh, share):
    data, drawn = mg.collect(Slider(), steps=1000), []
    data = replace(data, rewards=1.0 * np.isin(range(len(data.states)), data.step_rows[::100]))
    batches = Replay.batches
    monkeypatch.setattr(Replay, "batches", lambda *given: drawn.append(given[1]) or batches(*given))
    with learning():
        new_fitter(data, architecture_for(data, "mlp", FitSettings()), Random(0)).learn(
            90, fresh=fresh
        )
    assert data.rewards[np.vstack(drawn)].mean() == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize(
    ("steps", "budget", "ripeness"),
    [(900, 900, 0), (9000, 20_000, 0), (12_000, 20_000, 0.5), (15_000, 20_000, 1)],
)
def test_only_a_long_run_ripens_and_only_toward_its_end(steps, budget, ripeness):
    learner = MagicMock(**{"world.model.data.steps": steps, "settings.steps": budget})
    assert ActorCritic.ripeness.fget(learner) == pytest.approx(ripeness)


def test_a_last_reward_is_learned_apart_and_survives_saving(tmp_path):
    mg.fit(mg.collect(Cliff(-50), steps=1000), updates=1500, kind="mlp").save(tmp_path)
    model = mg.load(tmp_path)
    rewards = model.rollout(torch.zeros(2, 1), torch.tensor([[[0.0]], [[0.99]]]))[1].mean(0)
    assert model.ensemble.outcomes.jumps
    assert rewards[:, 0].tolist() == pytest.approx([-1, -50], rel=0.1)


@pytest.mark.parametrize(("last", "escapes"), [(-10, False), (-1, True)])
def test_a_punished_end_is_no_way_out_of_the_costs(last, escapes):
    model = mg.fit(mg.collect(Cliff(last), steps=400), updates=3, kind="mlp").ensemble
    shaped, plain = task_return(model, True), Return(model)
    for objective in (shaped, plain):
        objective.take(model.replay())
    assert plain.forfeit > 0.9 and (shaped.forfeit > 0.5) == escapes != shaped.fears_ends


def test_a_relay_goes_on_from_the_last_rollout_if_that_survived():
    agent = mg.train(Slider(), steps=50, width=8)
    model, policy = agent.model.ensemble, agent.policy
    with learning():
        world = World(model, model.replay(), Return(model))
        (scenario,), relay = world.scenarios(1, 4, 3, 0, Random(0)), Relay(world, policy, 4)
        fresh, rollout = world.start(policy, scenario), imagine(world, policy, scenario, None)
    relay.share.fill_(0.6)
    relay.keep(rollout, torch.tensor([[1.0], [1], [0], [1]]))
    carry = relay.start(fresh, torch.tensor([[0.0], [1], [-1], [-1]]))[0]
    ends = rollout.carries[-1]
    assert torch.equal(carry, torch.stack([ends[0], fresh[0][1], fresh[0][2], ends[3]]))


def test_the_model_grows_for_what_it_cannot_fit_and_not_for_noise():
    data, random = mg.collect(Slider(), steps=2000), np.random.default_rng(0)
    pushes = np.roll(data.actions, 1, 0)

    def depth(states):
        return mg.fit(replace(data, states=states), updates=500, kind="mlp").architecture.depth

    assert depth(np.sign(np.sin(4 * pushes))) == 3
    assert depth(pushes + random.normal(size=pushes.shape)) == 2


def test_learning_has_stalled_when_no_state_matters_of_late_unless_that_is_the_best():
    data = mg.collect(Slider(), steps=400)
    early = np.where(np.arange(len(data.states)) < 100, abs(data.states[:, 0]), 0)
    for rewards, stalled in ((early, True), (-early, False)):
        changed = replace(data, rewards=rewards)
        assert nothing_found(changed, Scaling.of(changed), 200) == stalled
        assert not nothing_found(changed, Scaling.of(changed), 400)


def test_a_widened_network_gives_what_it_gave_and_its_new_units_can_learn():
    generator = torch.Generator().manual_seed(0)
    network = Network([3, 4, 4, 2], generator, members=2, gain=1.0)
    inputs = torch.randn(6, 3, generator=generator)
    before = network(inputs)
    network.widen(7, generator)
    after = network(inputs)
    assert torch.allclose(after, before, atol=1e-6)
    shapes = [each.shape[1:] for each in network.weights]
    assert shapes == [(3, 7), (7, 7), (7, 2)]
    assert all(each.all() for each in torch.autograd.grad(after.sum(), network.weights[-1]))


def widths(agent):
    shape = agent.model.architecture
    return {
        shape.width,
        shape.outcome_width,
        *agent.policy.shape["hidden"],
        agent.critic.shape["width"],
    }


def test_networks_are_slim_until_the_steps_are_many_and_a_saved_run_goes_on(monkeypatch, tmp_path):
    few = RECIPE._replace(model=RECIPE.model._replace(few=(8, 500), refit=50))
    monkeypatch.setattr(modelling, "RECIPE", few)
    assert widths(mg.train("Pendulum-v1", steps=100, out=tmp_path / "run")) == {32}
    agent = mg.train("Pendulum-v1", steps=150, out=tmp_path / "run", resume=True)
    loaded = mg.load(tmp_path / "run")
    assert widths(agent) == widths(loaded) == {64}
    assert agent.predict([1, 0, 0])[0] == loaded.predict([1, 0, 0])[0]


@pytest.mark.parametrize(
    ("options", "width"), [({"width": 16}, 16), ({"start": lambda _: [0.0]}, 64)]
)
def test_no_network_is_slim_with_a_given_width_or_on_a_machine(options, width):
    assert widths(mg.train("Pendulum-v1", steps=50, **options)) == {width}
