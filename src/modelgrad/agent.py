"""The thing that acts, saves and exports."""

from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from modelgrad import runs
from modelgrad.compute.capture import engine
from modelgrad.compute.runtime import Random, learning
from modelgrad.controllers.methods import task_return
from modelgrad.controllers.mpc import Planner
from modelgrad.controllers.policy import Policy
from modelgrad.controllers.world import World
from modelgrad.deployment.guard import Guarded
from modelgrad.deployment.onnx_file import write_onnx
from modelgrad.deployment.predicting import OWN, Predictor, State
from modelgrad.deployment.safeguards import unasked_safe
from modelgrad.deployment.standalone import Standalone
from modelgrad.errors import InputError
from modelgrad.model import Model
from modelgrad.regulation.design import rig_world
from modelgrad.regulation.planning import RigPlanner
from modelgrad.regulation.regulator import Regulator
from modelgrad.results import ControlResult, evidence_of
from modelgrad.settings import ControlSettings
from modelgrad.storage import PathLike


class Agent(ControlResult):
    """A controller, with the data, and the model if any, that it was learned from."""

    model: Model | None

    @classmethod
    def of(cls, result: ControlResult) -> Self:
        """A saved controller, ready to act."""
        return cls(**{**vars(result), "model": result.model and Model(**vars(result.model))})

    def __repr__(self) -> str:
        return f"Agent(method={self.method!r}, steps={self.steps})"

    def _repr_html_(self) -> str:
        from modelgrad.report.notebook import summary

        return summary(evidence_of(self))

    def __getstate__(self) -> dict[str, Any]:
        """A copy sets up its own means of acting."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def method(self) -> str:
        return self.settings["method"]

    @cached_property
    @learning()
    def controller(self) -> Policy:
        """What acts: the policy, or for `mpc` a planner that starts from the policy."""
        if self.method != "mpc" or self.model is None:
            return self.policy
        if isinstance(self.policy, Regulator):
            settings = ControlSettings.of(self.settings)
            rig = rig_world(self.model.ensemble, settings, Random(settings.seed), rivals=False)
            return RigPlanner(rig, self.policy)
        ensemble = self.model.ensemble
        discount = self.critic.discount if self.critic else self.settings.get("discount")
        objective = task_return(ensemble, self.critic is not None)
        world = World(ensemble, ensemble.replay(), objective)
        return Planner(world, self.policy, self.critic, self.settings["horizon"], discount)

    def predict(
        self,
        observation: Any,
        state: State | None = OWN,
        episode_start: Any = None,
        deterministic: bool = True,
        future: Any = None,
    ) -> tuple[Any, State | None]:
        """The action for one observation or a batch, and the `state` to pass to the next call.

        Calls that leave out `state` go on from each other, and None starts afresh. A bad reading
        never reaches the action. Five in a row raise `SensorFault`.

        With a preview, `future` has the disturbances, schedules and set points of the coming rows.
        Where it is missing, short or NaN, the last value holds.
        """
        return self._predictor.predict(observation, state, episode_start, deterministic, future)

    def follow(self, observation: Any, applied: Any, state: State | None = OWN) -> State | None:
        """The next `state`, when something else chose the action that was `applied`.

        Call it in place of `predict` during manual operation, so that taking over causes no bump.
        """
        return self._predictor.follow(observation, applied, state)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a run folder, with its report, that `modelgrad.load` opens."""
        runs.save(self, path, overwrite)

    @learning()
    def export(self, path: PathLike, force: bool = False, overwrite: bool = False) -> None:
        """Write the controller as ONNX, as an FMU, or as C with its header, by the file's ending.

        Without `force`, one that is unusable, or whose safe action is in doubt, is refused.
        Without `overwrite`, only an earlier export is replaced.
        """
        path = Path(path)
        if (ending := path.suffix.lower()) not in (".onnx", ".c", ".fmu"):
            raise InputError(f"Cannot export to {path}: the name must end in .c, .fmu or .onnx.")
        if not self.trained:
            raise InputError("This run has not learned a controller yet. Resume it first.")
        if self.controller is not self.policy:
            raise InputError(
                "An mpc agent searches its model at every step, so it has no fixed policy to "
                "export. Train one in the same model, which takes no real step, and export that: "
                "modelgrad.control(agent.model), or `modelgrad control RUN --out NEW`."
            )
        if not force and (objection := self.objection):
            raise InputError(f"{objection} To export it all the same, use force.")
        controller = Standalone(self.guarded, self.trust)
        if ending == ".onnx":
            return write_onnx(controller, path, overwrite)
        if not engine():
            raise InputError("C is written by the replay engine, which fails here. Export ONNX.")
        from modelgrad.deployment.c_source import write_c
        from modelgrad.deployment.fmu import write_fmu

        return (write_c if ending == ".c" else write_fmu)(controller, path, overwrite)

    @property
    def objection(self) -> str:
        """Why it should not be handed over, and what to do about that. Empty if it may be."""
        if (trust := self.trust).verdict == "unusable":
            return f"This controller is unusable. {trust.reasons[0]} {trust.experiment}".strip()
        return unasked_safe(self.data.signals, self.guarded.safe.numpy(), self.settings)

    @cached_property
    @learning()
    def guarded(self) -> Guarded:
        return Guarded(self.controller, self.scaling, self.safeguards)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.guarded, self.settings["seed"], self.settings.get("eager", False))
