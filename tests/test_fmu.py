import zipfile

import fmpy
import numpy as np
import pytest
from fmpy.validation import validate_fmu
from made_up import actions, observations, random_agent
from test_export import assert_follows_predict, assert_same_closed_loop, numbers

DT = 0.5


class InFmu:
    """Takes one sample in `parts` steps of the host."""

    def __init__(self, agent, path, parts=1):
        agent.export(path)
        assert validate_fmu(str(path)) == []
        description = fmpy.read_model_description(path)
        self.variables = {each.name: each for each in description.modelVariables}
        self.fmu = fmpy.instantiate_fmu(fmpy.extract(path, path.parent / "fmu"), description)
        self.time, self.step, self.parts = 3.0, (agent.data.signals.dt or 1) / parts, parts
        self.fmu.setupExperiment(startTime=self.time)
        self.fmu.enterInitializationMode()
        self.fmu.exitInitializationMode()

    def reals(self, causality):
        variables = self.variables.values()
        return [v.valueReference for v in variables if (v.causality, v.type) == (causality, "Real")]

    def __call__(self, observation):
        for part in range(self.parts):
            # Between two samples the inputs are not read.
            self.fmu.setReal(self.reals("input"), (numbers(observation) + 99 * part).tolist())
            self.fmu.doStep(self.time, self.step)
            self.time += self.step
        (self.status,) = self.fmu.getBoolean([0])
        return np.array(self.fmu.getReal(self.reals("output")))


@pytest.mark.parametrize("kind", ["regulator", "box", "multi-discrete"])
def test_an_fmu_matches_predict(kind, tmp_path):
    agent = random_agent(kind)
    assert_follows_predict(agent, InFmu(agent, tmp_path / "policy.fmu"))


@pytest.mark.parametrize("parts", [1, 7])
def test_it_acts_once_a_sample_in_closed_loop(parts, tmp_path):
    agent = random_agent("regulator")
    assert_same_closed_loop(agent, InFmu(agent, tmp_path / "policy.fmu", parts))


def test_a_long_step_of_the_host_holds_several_samples(tmp_path):
    agent = random_agent("regulator")
    in_fmu, (seen,) = InFmu(agent, tmp_path / "policy.fmu"), observations(agent, 1)
    in_fmu.step = 3 * DT
    taken = [in_fmu(seen) for _ in range(3)]
    np.testing.assert_allclose(taken, actions(agent, [seen] * 9)[2::3], atol=0.01)


def test_names_stay_text_and_a_host_can_simulate_it(tmp_path):
    agent = random_agent("regulator", names=('T <"&> °C', "fault", "a\x00\nb"))
    names = list(InFmu(agent, tmp_path / "my rig.fmu").variables)
    assert names == ['T <"&> °C', "fault", 'T <"&> °C set point', "a  b", "fault_", "sample_time"]
    seen = [40.0, 20.0, 45.0]
    starts = dict(zip(names, seen, strict=False))
    result = fmpy.simulate_fmu(tmp_path / "my rig.fmu", stop_time=2, start_values=starts)
    np.testing.assert_allclose(result["a  b"], [10, *actions(agent, [seen] * 4)[:, 0]], atol=0.01)


def test_with_no_compiler_it_has_its_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.warns(UserWarning, match="no binary"):
        random_agent("box").export(tmp_path / "policy.fmu")
    assert validate_fmu(str(tmp_path / "policy.fmu")) == []
    with zipfile.ZipFile(tmp_path / "policy.fmu") as archive:
        assert {name.split("/")[0] for name in archive.namelist()} == {
            "sources",
            "modelDescription.xml",
        }
