"""The words around the plots: the heading, the verdict, notes on the data, and the settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelgrad.report.content import Badge, Cell, Section, Table, count
from modelgrad.report.run import Run

MOST_NAMES, MOST_NOTES, LONGEST_VALUE = 6, 30, 300


def heading(run: Run) -> tuple[str, str]:
    """The page's title, and a line on what the run holds."""
    signals = run.data.signals
    if signals.interface:
        title = signals.interface.id or "Your environment"
    else:
        title = f"{_listed(signals.actions)} → {_listed(signals.states)}"
    parts = [f"a model ({run.model.kind})"] if run.model else []
    parts += [f"a controller ({run.settings.get('method')})"] if run.policy else []
    columns = f"{count(len(signals.states), 'state')} and {count(len(signals.actions), 'action')}"
    return title, f"{' and '.join(parts).capitalize()} for a system of {columns}."


def verdict(run: Run) -> Section:
    facts: dict[str, Cell] = {"Real steps": run.data.steps, "Episodes": len(run.data.lengths)}
    if run.data.signals.dt:
        facts["One step"] = f"{run.data.signals.dt:.4g} s"
    if tests := run.records("test", "real"):
        facts["Tested return"] = np.mean(tests[-1]["real"])
    elif rounds := run.records("round", "return"):
        facts["Last return in training"] = rounds[-1]["return"]
    if rounds := run.records("round", "seconds"):
        facts["Seconds of training"] = sum(each["seconds"] for each in rounds)
    if run.model is None:
        text = "This controller was learned on the real environment alone, with no model to judge."
        return Section("Summary", [text], facts=facts)
    trust = run.model.trust
    facts = {"Predictions hold for": f"{trust.holds_for} of {trust.tried_for} steps", **facts}
    badge = Badge(trust.verdict.capitalize(), trust.verdict)
    return Section("How far to trust the model", trust.reasons, facts=facts, badge=badge)


def notes(run: Run) -> Section | None:
    text = [*run.data.notes, *(each["text"] for each in run.records("note", "text"))]
    if len(text) > MOST_NOTES:
        text[MOST_NOTES:] = [f"And {count(len(text) - MOST_NOTES, 'more note')}."]
    return Section("Notes", text) if text else None


def settings(run: Run) -> Section:
    signals = run.data.signals
    columns = {role: getattr(signals, role) for role in ("states", "actions", "disturbances")}
    rows = [("Data", ", ".join(f"{role}: {_listed(n)}" for role, n in columns.items() if n))]
    if run.model:
        rows.append(("Model", _assignments(vars(run.model.architecture))))
    if run.model and run.model.settings and run.policy:
        rows.append(("Fitting", _assignments(run.model.settings)))
    rows.append(("Controller" if run.policy else "Fitting", _assignments(run.settings)))
    return Section("Settings", table=Table(("Part", "Settings"), rows))


def _assignments(values: Any) -> str:
    given = {name: repr(value) for name, value in values.items() if value is not None}
    return ", ".join(f"{name}={value[:LONGEST_VALUE]}" for name, value in given.items())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more
