"""The words around the plots: the heading, the verdict, notes on the data, and the settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from modelgrad.analysis.diagnosis import diagnose
from modelgrad.analysis.evidence import Evidence
from modelgrad.analysis.verdict import Verdict
from modelgrad.controllers.shaping import Shaping
from modelgrad.data.signals import LOGGED_ROLES
from modelgrad.report.content import Badge, Cell, Listing, Section
from modelgrad.wording import count, duration, number

NAMES_IN_TITLE, MOST_NAMES, MOST_NOTES = 3, 30, 30


def heading(run: Evidence) -> tuple[str, str]:
    """The page's title, and a line on what the run holds."""
    signals = run.data.signals
    if signals.interface:
        title = signals.interface.id or "Your environment"
    else:
        title = " → ".join(_listed(n, NAMES_IN_TITLE) for n in (signals.actions, signals.states))
    parts = [f"a model ({run.model.kind})"] if run.model else []
    parts += [f"a controller ({run.settings.get('method')})"] if run.policy else []
    source = "steps in the environment" if signals.interface else "logged data"
    return title, f"{' and '.join(parts).capitalize()}, learned from {source}."


def verdict(run: Evidence) -> Section:
    facts: dict[str, Cell] = {"Real steps": run.data.steps, "Episodes": len(run.data.lengths)}
    if run.data.signals.dt:
        facts["One step"] = duration(run.data.signals.dt)
    if run.tested_return is not None:
        facts["Tested return"] = run.tested_return
    elif rounds := run.records("round", "return"):
        facts["Last return"] = rounds[-1]["return"]
    if rounds := run.records("round", "seconds"):
        facts["Training time"] = f"{number(sum(each['seconds'] for each in rounds))} s"
    if run.verdict:
        return judged("controller", run.verdict, facts, run.guarding)
    return _on_model(run, facts)


def model_verdict(run: Evidence) -> Section | None:
    """It comes second where there is a controller."""
    return _on_model(run, {}) if run.verdict and run.trust else None


def _on_model(run: Evidence, facts: Mapping[str, Cell]) -> Section:
    assert run.trust
    holds = f"{run.trust.holds_for} of {run.trust.tried_for}"
    return judged("model", run.trust, {"Steps it holds for": holds, **facts})


def judged(
    subject: str, trust: Verdict, facts: Mapping[str, Cell], more: Sequence[str] = ()
) -> Section:
    text = [*trust.reasons, *filter(None, [trust.experiment]), *more]
    badge = Badge(trust.verdict.capitalize(), trust.verdict)
    return Section(f"How far to trust the {subject}", text, facts=facts, badge=badge)


def notes(run: Evidence) -> Section | None:
    text = [*run.data.notes, *(each["text"] for each in run.records("note", "text"))]
    if len(text) > MOST_NOTES:
        text[MOST_NOTES:] = [f"And {count(len(text) - MOST_NOTES, 'more note')}."]
    return Section("Notes", text) if text else None


def shaping(run: Evidence) -> Section | None:
    records = [each["shaping"] for each in run.metrics if "shaping" in each]
    notes = {kind.__name__: kind.note for kind in Shaping.__subclasses__()}
    used = Counter(name for each in records for name in each)
    rows = [
        (name, f"{count} of {len(records)}", notes.get(name, "")) for name, count in used.items()
    ]
    text = ["These changed what was learned, but no return shown here."]
    table = Listing(("Change", "Rounds", "Why"), rows)
    return Section("Changes to your objective", text, table=table) if rows else None


def settings(run: Evidence) -> Section:
    signals = run.data.signals
    columns = {role: getattr(signals, role) for role in LOGGED_ROLES}
    rows = [(role.capitalize(), _listed(names)) for role, names in columns.items() if names]
    if signals.interface and signals.interface.kwargs:
        rows.append(("Environment", _assignments(signals.interface.kwargs)))
    if run.model:
        rows.append(("Model", _assignments(vars(run.model.architecture))))
    if run.fit_settings and run.fit_settings != run.settings:
        rows.append(("Fitting", _assignments(run.fit_settings)))
    rows.append(("Controller" if run.policy else "Fitting", _assignments(run.settings)))
    return Section("Settings", table=Listing(("Part", "Settings"), rows))


def diagnosis(run: Evidence) -> Section | None:
    if not (findings := diagnose(run)):
        return None
    text = [finding.remedy for finding in findings if finding.sound is False] or [
        "No part of the model was found weak, so look to the controller: train it for longer, "
        "or let it imagine a longer horizon."
    ]
    badges = {True: ("Sound", "good"), False: ("Weak", "caution"), None: ("Unknown", "plain")}
    rows = [(each.part, Badge(*badges[each.sound]), each.evidence) for each in findings]
    table = Listing(("Part", "Finding", "Evidence"), rows)
    return Section("If the return falls short", text, table=table)


def _assignments(values: Mapping[str, Any]) -> str:
    given = {name: value for name, value in values.items() if value is not None}
    return ", ".join(f"{name}={value!r}" for name, value in given.items())


def _listed(names: Sequence[str], most: int = MOST_NAMES) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
