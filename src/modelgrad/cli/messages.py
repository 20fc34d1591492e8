"""What each command says when it is done: the result, any warnings, and the next step."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from click import echo, style

from modelgrad.wording import duration

if TYPE_CHECKING:
    from modelgrad import Agent, Model, Trajectories
    from modelgrad.analysis.verdict import Verdict
    from modelgrad.comparison.scores import Comparison
    from modelgrad.evaluation import Evaluation
    from modelgrad.simulation import Simulation

COLOURS = {"good": "green", "caution": "yellow", "unusable": "red"}


def line(*words: object) -> str:
    """A command that can be pasted into a shell."""
    return shlex.join(["modelgrad", *map(str, words)])


def how_to_resume(arguments: Sequence[str]) -> str:
    kept = [each for each in arguments if each not in ("--overwrite", "--resume")]
    return f"No step is lost. To go on: {line(*kept, '--resume')}"


def trained(agent: Agent, run: Path) -> None:
    rounds = [each for each in agent.metrics if each["stage"] == "round"]
    seconds = sum(each["seconds"] for each in rounds)
    echo(f"Trained by {agent.method} on {agent.steps:,} real steps in {seconds:.1f} s.")
    if returns := [each["return"] for each in rounds if each.get("return") is not None]:
        latest = ", ".join(f"{each:.5g}" for each in returns[-5:])
        echo(f"The latest returns, while still exploring: {latest}")
    _doubts_and_notes(agent)
    handed_over(agent, run)


def collected(data: Trajectories, file: Path) -> None:
    echo(f"Wrote {_size(data)} to {file}.")
    echo(f"Next: {line('fit', file, '--out', Path('runs', file.stem))}")


def excited(signal: Mapping[str, Any], actions: Sequence[str], file: Path) -> None:
    echo(f"Wrote {len(signal[actions[0]]):,} rows of {', '.join(actions)} to {file}.")
    echo("Apply them to the rig row by row, and log its states beside them.")
    columns = ("--states", "STATES", "--actions", ",".join(actions))
    echo(f"Next: {line('fit', 'LOG', *columns, '--out', 'RUN')}")


def was_read(data: Trajectories) -> None:
    apart = f", {duration(data.signals.dt)} apart" if data.signals.dt else ""
    echo(f"Read {_size(data)}{apart}.")
    _list("Note:", data.notes)


def fitted(model: Model, run: Path) -> None:
    echo(f"Fitted {model.architecture.members} models of the kind {model.kind}.")
    _verdict("model", model.trust)
    _notes(model.metrics)
    goal = ["--track", model.signals.states[0]] if model.data.rewards is None else []
    usable = model.trust.verdict != "unusable"
    _close(run, line("control", run, *goal) if usable else None)


def simulated(result: Simulation, file: Path | None) -> None:
    was_read(result.data)
    echo(result)
    if file:
        echo(f"Wrote the real and the predicted states to {file}.")


def controlled(agent: Agent, run: Path, earlier: Path | None) -> None:
    echo(f"Trained a controller by {agent.method}, inside the model.")
    if earlier:
        echo(f"The earlier controller is kept in {earlier}.")
    _doubts_and_notes(agent)
    handed_over(agent, run)


def evaluated(result: Evaluation, record: Mapping[str, Any], video: Path | None) -> None:
    echo(f"{result}, from {result.returns.min():.6g} to {result.returns.max():.6g}.")
    if "imagined" in record:
        echo(f"From the same starts, the model expected {fmean(record['imagined']):.6g}.")
    if video:
        echo(f"Video: {video}")


def handed_over(agent: Agent, run: Path) -> None:
    _on_controller(agent)
    if agent.trust.verdict != "unusable" and agent.objection:
        echo(agent.objection)
    _close(run, _next_step(agent, run))


def exported(agent: Agent, files: Sequence[Path]) -> None:
    _on_controller(agent)
    echo(f"Wrote {' and '.join(map(str, files))}.")


def compared(comparison: Comparison, folder: Path) -> None:
    echo(comparison)
    _close(folder, None)


def _size(data: Trajectories) -> str:
    episodes = len(data.lengths)
    return f"{data.steps:,} steps in {episodes:,} episode{'s' * (episodes != 1)}"


def _verdict(subject: str, trust: Verdict) -> None:
    echo(f"Verdict on the {subject}: {style(trust.verdict, COLOURS[trust.verdict], bold=True)}")
    _list("  -", trust.reasons)
    if trust.verdict != "good" and trust.experiment:
        echo(trust.experiment)


def _on_controller(agent: Agent) -> None:
    _verdict("controller", agent.trust)
    echo(" ".join(agent.guarded.described()))


def _doubts_and_notes(agent: Agent) -> None:
    if agent.model and agent.model.trust.verdict != "good":
        _verdict("model", agent.model.trust)
    _notes(agent.metrics)


def _notes(metrics: Iterable[Mapping[str, Any]]) -> None:
    _list("Note:", (each["text"] for each in metrics if each["stage"] == "note"))


def _list(mark: str, sentences: Iterable[str]) -> None:
    for sentence in dict.fromkeys(sentences):
        echo(f"{mark} {sentence}")


def _next_step(agent: Agent, run: Path) -> str | None:
    signals = agent.data.signals
    name, tested = signals.env_id, any(each["stage"] == "test" for each in agent.metrics[-1:])
    if agent.trust.verdict == "unusable" and "steps" in agent.settings:
        return line("train", name or "ENV", "--steps", 3 * agent.steps, "--out", run, "--resume")
    if agent.policy.layout.native and not tested:
        # A run never imports a module unasked.
        return line("evaluate", run, *() if name and ":" not in name else ("--env", name or "ENV"))
    return None if agent.objection or agent.method == "mpc" else line("export", run, "policy.c")


def _close(folder: Path, command: str | None) -> None:
    echo(f"Report: {folder / 'report.html'}")
    if command:
        echo(f"Next: {command}")
