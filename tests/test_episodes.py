"""The verdict on an environment's controller."""

import gymnasium
import numpy as np
import pytest
from made_up import Slider

import modelgrad as mg
from modelgrad.analysis.episodes import episode_verdict, episodes_of
from modelgrad.data.journal import Journal
from modelgrad.data.signals import Signals


def played(*episodes):
    """Each episode is its rewards, and whether it terminated."""
    journal, zero = Journal(Signals(("s",), ("a",))), np.zeros(1)
    for rewards, terminated in episodes:
        number = journal.reset(zero)
        for step, reward in enumerate(rewards, 1):
            journal.step(number, zero, reward, zero, terminated and step == len(rewards))
    return journal.data()


def costs(first, last, steps):
    return list(np.linspace(-first, -last, steps))


WANDERS = [(costs(5, 7, 50), False), (costs(6.1, 5.2, 50), False)]
FALLS = [([1] * steps, True) for steps in (12, 20, 17)]
TRIPS = [(costs(1, 0.9 + steps / 100, steps), True) for steps in (2, 5, 3)]
CLIFF = [([-1, -1, -100] * 20, False)]
# The random episodes, the tested one, and the verdict.
CASES = {
    "settles": (WANDERS, (costs(6, 0.2, 8) + costs(0.1, 0.01, 42), False), "good"),
    "a little better": (WANDERS, (costs(0.2, 0.1, 5) + costs(4, 5, 45), False), "caution"),
    "worse": (WANDERS, (costs(6, 8, 50), False), "unusable"),
    "balances": (FALLS, ([1] * 200, False), "good"),
    "falls later": (FALLS, ([1] * 60, True), "unusable"),
    "trips at once, which earns more": (TRIPS, ([-0.99], True), "unusable"),
    "trips, which chance never did": (WANDERS, ([-5.0, -5.5], True), "caution"),
    "stands still, away from the cliff": (CLIFF, ([-1] * 60, False), "unusable"),
    "arrives": (CLIFF, ([-1] * 13, True), "good"),
    "its time limit is an end": (
        [(rewards, True) for rewards, _ in WANDERS],
        (costs(0.5, 2, 50), True),
        "good",
    ),
}


def verdict(random, tested, success=None):
    episodes = [list(each._replace(success=success)) for each in episodes_of(played(tested))]
    rounds = [{"stage": "round", "steps": played(*random).steps}] * 2
    metrics = [*rounds, {"stage": "test", "episodes": episodes * 10}]
    return episode_verdict(played(*random, tested), metrics, {}, True)


@pytest.mark.parametrize("case", CASES)
def test_tested_episodes_are_set_against_random_ones(case):
    random, tested, expected = CASES[case]
    assert verdict(random, tested).verdict == expected


def test_is_success_overrules_the_rewards():
    assert verdict(*CASES["settles"][:2], success=False).verdict == "unusable"
    assert verdict(*CASES["falls later"][:2], success=True).verdict == "good"


def test_a_few_noisy_training_episodes_condemn_no_controller():
    rounds = [{"stage": "round", "steps": 49}] * 2
    for count, expected in ((3, "caution"), (20, "unusable")):
        assert episode_verdict(played(*FALLS * count), rounds, {}, True).verdict == expected


class Fussy(gymnasium.Wrapper):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": False}


def test_evaluate_decides_the_verdict_and_export_follows_it(tmp_path):
    model = mg.fit(mg.collect(Slider(), steps=200), kind="mlp", width=16, updates=300)
    agent = mg.control(model, updates=150)
    assert agent.trust.verdict == "caution" and "evaluate" in agent.trust.experiment
    mg.evaluate(agent, Slider())
    assert agent.trust.verdict == "good"

    mg.evaluate(agent, Fussy(Slider()))
    agent.save(tmp_path / "run")
    loaded = mg.load(tmp_path / "run")
    with pytest.raises(mg.InputError, match=r"unusable\. 20 of 20 .*is_success.*more steps.*force"):
        loaded.export(tmp_path / "policy.c")
    loaded.export(tmp_path / "policy.c", force=True)
    assert "// Verdict: unusable\n" in (tmp_path / "policy.h").read_text()
    page = (tmp_path / "run/report.html").read_text()
    assert page.index("trust the controller <span") < page.index("trust the model <span")


def test_training_hears_is_success():
    agent = mg.train(Fussy(Slider()), steps=1000, method="reinforce")
    assert agent.trust.verdict != "good" and "is_success" in agent.trust.reasons[0]


def test_an_agent_that_never_arrived_in_training_is_unusable():
    env = gymnasium.wrappers.TransformReward(Slider(), lambda _: -1.0)
    assert "never arrived" in mg.train(env, steps=100, width=4).objection


def test_a_test_of_another_task_leaves_the_verdict_alone():
    agent = mg.train("Pendulum-v1", steps=50, width=4)
    before = agent.trust
    mg.evaluate(agent, episodes=1, env_kwargs={"g": 0.0})
    assert agent.trust == before
