"""`compare`: many runs of `train` side by side, each scored as it learns."""

import hashlib
import io
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import joblib
from gymnasium.envs.registration import EnvSpec

from modelgrad import storage
from modelgrad.agent import Agent
from modelgrad.comparison.scores import Comparison, Run
from modelgrad.envs.interface import opened
from modelgrad.errors import InputError, import_extra
from modelgrad.evaluation import evaluate
from modelgrad.models.selection import FEWEST_STEPS
from modelgrad.progress import progress
from modelgrad.settings import CompareSettings, GuardSettings, TrainSettings
from modelgrad.storage import PathLike
from modelgrad.training.loop import train

# A method that learns no model needs about a hundred times the steps.
STEPS = {"gradient": 1000, "mpc": 1000, "cem": 100_000, "reinforce": 200_000}
# A run is scored again once its steps have grown by this factor, or scoring would outlast it.
SPACING = 1.15


def compare(
    env: str, *, out: PathLike | None = None, overwrite: bool = False, **options: Any
) -> Comparison:
    """Train each method with each seed, in parallel. Options: see `CompareSettings`.

    With `out`, the scores and a report go to that folder, and a run that it already holds is not
    repeated unless `overwrite` is set.
    """
    settings = CompareSettings.of(options)
    if not isinstance(env, str):
        raise InputError(
            "compare needs an environment id: each run makes its own environment, and an object "
            "is never copied. Register yours with gymnasium.register."
        )
    plans = _plans(env, settings)
    with opened(env, settings.env_kwargs):
        pass  # a fault here would fail every run
    scores = None if out is None else _scores_folder(Path(out), overwrite)
    finished = {}
    for plan in plans if scores and not overwrite else ():
        with suppress(InputError, TypeError):  # a missing or damaged file means a run to do
            finished[plan.name] = Run(**storage.read_json(f"{scores}/{plan.name}.json"))
    if left := [plan for plan in plans if plan.name not in finished]:
        runner = _on_ray if settings.ray else _on_this_machine
        with progress("Comparing", len(plans), "runs") as show:
            show(len(finished))
            for plan, run in runner(left, settings.jobs):
                if scores and not run.error:
                    storage.write_json(scores / f"{plan.name}.json", vars(run))
                finished[plan.name] = run
                show(len(finished))
    comparison = ShownComparison(env, settings, [finished[plan.name] for plan in plans])
    if out is not None:
        from modelgrad.comparison.page import write_comparison

        write_comparison(Path(out, "report.html"), comparison)
    return comparison


class ShownComparison(Comparison):
    def _repr_html_(self) -> str:
        from modelgrad.comparison.page import summary

        return summary(self)


@dataclass(frozen=True)
class Plan:
    """All that decides one run's scores."""

    env: str
    settings: TrainSettings
    episodes: int
    # Another process knows nothing of what the user's script has registered.
    spec: EnvSpec | None

    @property
    def name(self) -> str:
        """Two plans share a name only if they are the same."""
        guarding = {each.name for each in fields(GuardSettings)} - {"seed"}
        settings = {name: v for name, v in vars(self.settings).items() if name not in guarding}
        decisive = [self.env, settings, self.episodes]
        text = json.dumps(decisive, sort_keys=True, default=joblib.hash)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        return f"{self.settings.method}-{self.settings.seed}-{digest}"

    def unscored(self) -> Run:
        return Run(self.settings.method, self.settings.seed)

    def carry_out(self) -> tuple["Plan", Run]:
        run = self.unscored()
        if self.spec:
            gymnasium.registry[self.env] = self.spec
        try:
            # The terminal belongs to the progress of the whole comparison.
            with redirect_stderr(io.StringIO()):
                _warm_up()
                self._train(run)
        except Exception as error:
            run.error = f"{type(error).__name__}: {error}"
        return self, run

    def _train(self, run: Run) -> None:
        seconds, started = 0.0, time.perf_counter()

        def score(agent: Agent) -> None:
            nonlocal seconds, started
            seconds += time.perf_counter() - started
            is_last = agent.steps == self.settings.steps
            if is_last or not run.steps or agent.steps >= SPACING * run.steps[-1]:
                kwargs = self.settings.env_kwargs
                result = evaluate(agent, self.env, env_kwargs=kwargs, episodes=self.episodes)
                run.add(agent.steps, seconds, result.mean_return)
            started = time.perf_counter()

        train(self.env, callback=score, **vars(self.settings))


def _plans(env: str, settings: CompareSettings) -> list[Plan]:
    methods, steps = settings.methods, settings.steps
    methods = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    if not methods:
        raise InputError("methods must name at least one method.")
    if not isinstance(steps, Mapping):
        steps = {} if steps is None else dict.fromkeys(methods, steps)
    budgets = {**STEPS, **steps}
    shared = [s for s in fields(TrainSettings) if s.name != "steps" and hasattr(settings, s.name)]

    def applying(method: str) -> dict[str, Any]:
        return {
            s.name: getattr(settings, s.name) for s in shared if method in s.metadata["methods"]
        }

    first = [TrainSettings(**applying(m), method=m, steps=budgets.get(m)) for m in methods]
    for name in steps.keys() - methods:
        raise InputError(f"steps names {name!r}, which is not among the methods {methods}.")
    if any((each.steps or 0) < FEWEST_STEPS for each in first):
        raise InputError(f"steps must be at least {FEWEST_STEPS}.")
    return [
        Plan(env, replace(each, seed=seed), settings.episodes, gymnasium.registry.get(env))
        for seed in range(settings.seed, settings.seed + settings.seeds)
        for each in first
    ]


def _scores_folder(out: Path, overwrite: bool) -> Path:
    scores = out / "scores"
    with storage.writing(out):
        if out.is_dir() and any(out.iterdir()) and not (scores.is_dir() or overwrite):
            raise InputError(f"{out} already exists, and holds no comparison. Choose another name.")
        scores.mkdir(parents=True, exist_ok=True)
    return scores


@cache
def _warm_up() -> None:
    """Load the compiled kernels, so that a process's first run is timed like the others."""
    evaluate(train("modelgrad/PointMass-v0", steps=FEWEST_STEPS, method="cem"), episodes=1)


def _on_this_machine(plans: Sequence[Plan], jobs: int | None) -> Iterator[tuple[Plan, Run]]:
    def in_workers(batch: Sequence[Plan]) -> Iterator[tuple[Plan, Run]]:
        # With one job, joblib would use this process, which a crash must not end.
        with joblib.parallel_config("loky", n_jobs=max(workers, 2), inner_max_num_threads=1):
            pool = joblib.Parallel(return_as="generator_unordered", batch_size=1)
        return pool(joblib.delayed(plan.carry_out)() for plan in batch)

    workers, left = min(jobs or joblib.cpu_count(), len(plans)), {plan.name: plan for plan in plans}
    # A process that dies takes the pool with it. The rest then run alone, to show which it was.
    with suppress(BrokenProcessPool):
        for plan, run in in_workers(plans) if workers > 1 else ():
            yield left.pop(plan.name), run
    for plan in left.values():
        try:
            yield from in_workers([plan])
        except BrokenProcessPool as error:
            yield plan, _died(plan, error)


def _on_ray(plans: Sequence[Plan], jobs: int | None) -> Iterator[tuple[Plan, Run]]:
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        try:
            ray.init("auto", logging_level="error")
        except ConnectionError as error:
            raise InputError(
                "Found no Ray cluster. Start one with 'ray start --head', or set RAY_ADDRESS."
            ) from error
    task = ray.remote(num_cpus=1, max_retries=0)(lambda plan: plan.carry_out()[1])
    waiting, running = list(plans), dict[Any, Plan]()
    while waiting or running:
        while waiting and len(running) < (jobs or len(plans)):
            plan = waiting.pop(0)
            running[task.remote(plan)] = plan
        [done], _ = ray.wait(list(running))
        plan = running.pop(done)
        try:
            yield plan, ray.get(done)
        except ray.exceptions.RayError as error:
            yield plan, _died(plan, error)


def _died(plan: Plan, error: Exception) -> Run:
    return replace(plan.unscored(), error=f"Its process failed: {' '.join(str(error).split())}")
