import inspect
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import modelgrad as mg
from modelgrad import settings
from modelgrad.cli.commands import main
from modelgrad.envs.point_mass import PointMass

POINT = "modelgrad/PointMass-v0"
CALLS = {
    "train": ([mg.train], settings.TrainSettings),
    "collect": ([mg.collect], settings.CollectSettings),
    "excite": ([mg.excite], None),
    "fit": ([mg.read, mg.fit], settings.FitSettings),
    "simulate": ([mg.read, mg.simulate], None),
    "control": ([mg.control], settings.ControlSettings),
    "evaluate": ([mg.evaluate], settings.EvaluateSettings),
    "compare": ([mg.compare], settings.CompareSettings),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def refusal(line):
    """The message, which must stand alone on standard error."""
    result = run(line, code=2)
    assert result.stdout == "" and result.stderr.count("\n") == 1
    return result.stderr


def next_command(result):
    return re.search(r"^Next: modelgrad (.*)", result.stdout, re.MULTILINE)[1]


def parsed(line):
    name, *arguments = shlex.split(line)
    return main.commands[name].make_context(name, arguments).params


def write_log(name, seed, titles=("Temperature (degC)", "heater")):
    """T' = 0.8 T + 0.1 heater + 4, every 2 s."""
    heater = mg.excite({"heater": (0, 100)}, rows=400, hold=(2, 15), seed=seed)["heater"]
    temperature = [20.0]
    for power in heater[:-1]:
        temperature.append(0.8 * temperature[-1] + 0.1 * power + 4)
    columns = {"Time": 2 * np.arange(400), titles[0]: temperature, titles[1]: heater}
    pd.DataFrame(columns).to_csv(name, index=False)


@pytest.mark.parametrize("command", CALLS)
def test_every_argument_has_its_flag(command):
    calls, declared = CALLS[command]
    wanted = {each.name for each in fields(declared)} if declared else set()
    for call in calls:
        parameters = inspect.signature(call).parameters.values()
        wanted |= {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert wanted - {each.name for each in main.commands[command].params} <= {"callback"}


def test_help_imports_nothing_heavy():
    script = """if True:
        import sys
        from modelgrad.cli import main
        for command in [[], *([name] for name in main.commands)]:
            main([*command, "--help"], standalone_mode=False)
        print({"torch", "numba", "pandas", "scipy", "matplotlib"} & set(sys.modules))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.count("Usage:") == len(main.commands) + 1 and printed.endswith("set()\n")


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("control r --track A,B --track C", "track", ["A", "B", "C"]),
        ("control r --track 'Flow (l, total),B'", "track", ["Flow (l, total)", "B"]),
        ("control r --bounds u=0:100,v=-1:1e3", "bounds", {"u": (0, 100), "v": (-1, 1000)}),
        ("control r --bounds u=0,100,v=-1,1", "bounds", {"u": (0, 100), "v": (-1, 1)}),
        ("control r --limits T=:60 --limits a,b=5:", "limits", {"T": (None, 60), "a,b": (5, None)}),
        ("control r --rates =1+1=0.5", "rates", {"=1+1": 0.5}),
        ("control r --reward '-(T - 40)**2'", "reward", "-(T - 40)**2"),
        ("control r --no-critic", "critic", False),
        ("control r", "critic", None),
        ("fit f --out r --signs 'u->T=+,v->T=-1'", "signs", {"u->T": 1, "v->T": -1}),
        ("fit f --out r --states 'T=a, b' --states c", "states", ["T=a, b", "c"]),
        ("evaluate r --env-kwargs d=3,target=[0,1,0]", "env_kwargs", {"d": 3, "target": [0, 1, 0]}),
        ("evaluate r --env-kwargs a=false,b=False", "env_kwargs", {"a": False, "b": False}),
        ("evaluate r --env-kwargs file=my.xml", "env_kwargs", {"file": "my.xml"}),
        ("""evaluate r --env-kwargs '{"g": 9.8}'""", "env_kwargs", {"g": 9.8}),
        ("compare E --steps 600", "steps", 600),
        ("compare E --steps cem=900,mpc=50", "steps", {"cem": 900, "mpc": 50}),
        ("excite --out f --hold 2:30", "hold", (2, 30)),
    ],
)
def test_flags_become_values(line, name, value):
    assert parsed(line)[name] == value


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("control r --bounds heater", "--bounds takes NAME=LOW:HIGH, not 'heater'."),
        ("control r --bounds heater=0,5:10", "--bounds takes"),
        ("control r --rates heater=0,5", "--rates takes NAME=NUMBER"),
        ("train E --out r --env-kwargs target=[1,2", "--env-kwargs takes KEY=VALUE"),
        ("train E --out r --steps many", "--steps takes INTEGER, not 'many'."),
        ("train Pendulm-v1 --steps 100 --out r", "Did you mean 'Pendulum-v1'"),
        ("train Pendulum-v1 --steps 100 --method cme --out r", "Did you mean 'cem'"),
        (f"collect {POINT} --steps 10 --out data.doc", "must end in one of .csv"),
        ("fit nothing.csv --states T --actions u --out r", "nothing.csv"),
        ("evaluate nowhere", "nowhere"),
        ("excite --out signal.csv", "bounds"),
    ],
)
def test_bad_input_gets_one_message(line, said):
    assert said in refusal(line)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "line",
    [
        "train Unknown-v0 --steps 100 --out taken",
        "collect Unknown-v0 --steps 100 --out taken/policy.h",
        "excite --out taken/policy.h",
        "fit missing.csv --out taken",
        "simulate missing missing.csv --out taken/policy.h",
        "evaluate missing --video taken/policy.h",
        "export missing taken/policy.c",
    ],
)
def test_what_exists_is_refused_before_anything_else(line):
    Path("taken").mkdir()
    Path("taken/policy.h").write_text("mine")
    assert "already exists" in refusal(line)
    assert [path.read_text() for path in Path("taken").iterdir()] == ["mine"]


def test_a_place_that_cannot_take_the_result_is_refused_before_anything_else():
    Path("file").touch()
    Path("folder.csv").mkdir()
    assert "is a file" in refusal("fit missing.csv --out file --overwrite")
    assert "Cannot write" in refusal("fit missing.csv --out file/runs/rig")
    assert "is a folder" in refusal("collect Unknown-v0 --out folder.csv --overwrite")


def test_each_command_names_the_next_and_gives_what_the_calls_give():
    said = run(f"collect {POINT} --steps 200 --seed 1 --env-kwargs d=1 --out data.csv")
    said = run(next_command(said) + " --updates 200")
    assert "Verdict on the model: " in said.stdout
    assert "no controller" in refusal("evaluate runs/data")
    said = run(next_command(said) + " --no-critic --updates 30")
    said = run(next_command(said) + " --episodes 3")

    data = mg.collect(POINT, steps=200, seed=1, env_kwargs={"d": 1})
    agent = mg.control(mg.fit(data, updates=200), critic=False, updates=30)
    expected = mg.evaluate(agent, episodes=3)
    assert str(expected) in said.stdout
    assert mg.load("runs/data").metrics[-1]["real"] == expected.returns.tolist()
    run(next_command(said))
    assert "policy_step" in Path("policy.h").read_text()


def test_a_log_goes_from_fit_to_a_controller():
    write_log("rig.csv", seed=0)
    write_log("other.csv", seed=1)
    write_log("renamed.csv", seed=1, titles=("temp", "power"))
    columns = "--states 'T=Temperature (degC)' --actions heater --time Time"
    said = run(f"fit rig.csv {columns} --updates 200 --out rig")
    assert "Read 399 steps in 1 episode, 2 s apart." in said.stdout

    printed = run("simulate rig other.csv --start 12 --out free.csv").stdout
    table, real = pd.read_csv("free.csv"), pd.read_csv("other.csv").to_numpy()
    assert table[["time", "T", "heater"]].to_numpy() == pytest.approx(real)
    assert table["given"].tolist() == [1] * 12 + [0] * 388
    free = mg.load("rig").simulate(real[:12, 1:2], real[:, 2:])[:, 0]
    assert table["T_predicted"].to_numpy() == pytest.approx(free)
    assert f"T: {np.sqrt(np.mean((free - real[:, 1])[12:] ** 2)):.4g} " in printed
    again = run("simulate rig renamed.csv --start 12 --states T=temp --actions heater=power")
    assert again.stdout in printed
    assert "NAME=COLUMN" in refusal("simulate rig renamed.csv --states temp --actions power")
    assert "nothing to predict" in refusal("simulate rig other.csv --start 400")

    run(next_command(said) + " --bounds heater=10:20 --updates 20")
    action, _ = mg.load("rig").predict(np.array([20.0, 70.0]))
    assert 10 <= action[0] <= 20


def test_excite_writes_the_signal():
    run("excite --bounds u=0:5 --rows 50 --dt 0.5 --rate 1 --seed 3 --out signal.csv")
    expected = mg.excite({"u": (0, 5)}, rows=50, dt=0.5, rate=1, seed=3)
    assert pd.read_csv("signal.csv").to_numpy() == pytest.approx(pd.DataFrame(expected).to_numpy())


def test_no_command_loses_what_train_made():
    run(f"train {POINT} --steps 50 --out trained")
    before = mg.load("trained").predict(np.zeros(4))[0]
    assert "--resume" in refusal(f"train {POINT} --steps 50 --out trained")
    run("control trained --updates 5 --out other")
    assert (mg.load("trained").predict(np.zeros(4))[0] == before).all()
    kept = re.search(r"kept in (.*)\.", run("control trained --updates 5").stdout)[1]
    assert (mg.load(kept).predict(np.zeros(4))[0] == before).all()


STALLS_ONCE = """
import pathlib, time
import gymnasium
from modelgrad.envs.point_mass import PointMass

class Stalls(PointMass):
    steps = 0

    def step(self, action):
        Stalls.steps += 1
        if Stalls.steps == 120 and not pathlib.Path("stalled").exists():
            pathlib.Path("stalled").touch()
            print("stalled", flush=True)
            for _ in range(6000):  # a signal that comes just before a sleep does not end it
                time.sleep(0.1)
        with open("steps", "a") as steps:
            steps.write(".")
        return super().step(action)

gymnasium.register("Stalls-v0", Stalls, max_episode_steps=50)
"""


def test_after_ctrl_c_the_printed_command_goes_on():
    Path("stalls.py").write_text(STALLS_ONCE)
    line = "train stalls:Stalls-v0 --steps 200 --method cem --out 'my run' --overwrite"
    line += " --env-kwargs d=1"
    with subprocess.Popen(
        [Path(sys.executable).with_name("modelgrad"), *shlex.split(line)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs deaf to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert process.stdout.readline() == "stalled\n"
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1].strip()
    assert process.returncode == 130 and message.startswith("Stopped.") and "\n" not in message
    said = run(message.partition("modelgrad ")[2])
    assert mg.load("my run").steps == len(Path("steps").read_text()) == 200
    assert "over 20 episodes" in run(next_command(said)).stdout


def test_a_fault_in_the_environment_keeps_its_traceback_and_says_how_to_go_on(monkeypatch):
    def step(self, action):
        raise RuntimeError("cable out")

    monkeypatch.setattr(PointMass, "step", step)
    with pytest.raises(RuntimeError, match=r"cable out\n.*--resume"):
        run(f"train {POINT} --steps 50 --out run")


def test_compare_prints_a_row_for_each_method():
    said = run(f"compare {POINT} --methods cem reinforce --seeds 1 --steps 100 --episodes 1")
    assert re.findall(r"^(\w+) +1 of 1 +100 ", said.stdout, re.MULTILINE) == ["cem", "reinforce"]
    assert Path("runs/compare-modelgrad-PointMass-v0/report.html").exists()
