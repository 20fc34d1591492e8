"""Every setting of the public calls, once. The command line makes its flags from these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from modelgrad.errors import InputError, suggest

KINDS = ("auto", "mlp", "rnn", "open-loop")
METHODS = ("gradient", "mpc", "cem", "reinforce")
BY_GRADIENT = METHODS[:2]

Range = tuple[float | None, float | None]
# An end of a limit may also be the name of a column.
Limit = tuple[float | str | None, float | str | None]
LONGEST_PREVIEW = LONGEST_DWELL = 1000


def setting(
    default: Any,
    help: str,
    choices: Sequence[str] = (),
    between: tuple[float, float] | None = None,
    methods: Sequence[str] = METHODS,
) -> Any:
    """A field with its help text, its choices or its range, and the methods that use it."""
    metadata = {"help": help, "choices": choices, "between": between, "methods": methods}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int = setting(0, "One seed gives one result.", between=(0, 2**63 - 1))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Settings from keyword arguments, with a clear error for a name that is not one."""
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            raise InputError(f"Unknown option {name!r}. {suggest(name, known)}")
        return cls(**given)

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            choices, between = each.metadata["choices"], each.metadata["between"]
            if value is None and each.default is None:
                continue
            if choices and value not in choices:
                raise InputError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")
            if each.type is bool and value not in (True, False):
                raise InputError(f"{name} must be True or False, not {value!r}.")
            if between:
                whole, (low, high) = isinstance(between[0], int), between
                fits = isinstance(value, Integral if whole else Real) and not isinstance(
                    value, bool
                )
                if not (fits and low <= value <= high):
                    raise InputError(
                        f"{name} must be a {'whole ' * whole}number from {low:g} to {high:,}, "
                        f"not {value!r}."
                    )
                object.__setattr__(self, name, int(value) if whole else float(value))
            method = getattr(self, "method", METHODS[0])
            if (
                method in METHODS
                and method not in each.metadata["methods"]
                and value != each.default
            ):
                raise InputError(f"{name} has no effect on the method {method!r}. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class EnvironmentSettings(Settings):
    env_kwargs: Mapping[str, Any] | None = setting(None, "Arguments for gymnasium.make.")


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(EnvironmentSettings):
    steps: int | None = setting(None, "Real steps to take, in all.", between=(1, 10**8))


@dataclass(frozen=True, kw_only=True)
class CollectSettings(BudgetSettings):
    episodes: int | None = setting(None, "Whole episodes to collect.", between=(1, 10**7))
    exploration: str = setting(
        "correlated",
        "Noise that holds its course for a while, or a new uniform draw at each step.",
        ("correlated", "uniform"),
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(EnvironmentSettings):
    seed: int = setting(10_000, "Episode i is reset with seed + i.", between=(0, 2**63 - 1))
    episodes: int = setting(20, "Episodes to run.", between=(1, 10**6))
    max_steps: int = setting(10_000, "Cut an episode that lasts this long.", between=(1, 10**9))


@dataclass(frozen=True, kw_only=True)
class LearningSettings(Settings):
    device: str = setting("auto", "'auto' uses a GPU for wide networks.", ("auto", "cpu", "cuda"))
    eager: bool = setting(False, "Run every update as plain PyTorch, which is slower.")
    width: int | None = setting(
        None, "Units in a hidden layer. By default it grows with the task.", between=(4, 2048)
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LearningSettings):
    kind: str = setting("auto", "The state model. 'auto' chooses by held-out error.", KINDS)
    members: int = setting(4, "Models in the ensemble.", between=(2, 32))


@dataclass(frozen=True, kw_only=True)
class ControllerSettings(LearningSettings):
    critic: bool = setting(True, "Close short rollouts with a critic, or imagine whole episodes.")
    horizon: int | None = setting(None, "Steps in an imagined rollout.", between=(1, 2000))
    baseline: bool = setting(True, "REINFORCE with reward-to-go and a baseline, or plain.")
    discount: float | None = setting(
        None,
        "What a reward one step later is worth. By default 0.98 to 0.995, by the episodes' length.",
        between=(0.01, 0.9999),
        methods=BY_GRADIENT,
    )
    learning_rate: float | None = setting(
        None,
        "The policy's peak rate. By default it follows the method and the task.",
        between=(1e-8, 1),
        methods=(*BY_GRADIENT, "reinforce"),
    )
    entropy: float | None = setting(
        None,
        "The first weight of the policy's entropy. By default 0.022.",
        between=(0.0, 10),
        methods=BY_GRADIENT,
    )


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(ControllerSettings, ModelSettings):
    exploration: float = setting(
        1.0, "The scale of the noise in real actions.", between=(0.0, 10), methods=BY_GRADIENT
    )


@dataclass(frozen=True, kw_only=True)
class GuardSettings(Settings):
    safe: Mapping[str, float] | None = setting(
        None, "The action to apply when a sensor is dead. By default, the one nearest 0."
    )
    valid: Mapping[str, Range] | None = setting(
        None, "The range of each sensor's readings. By default it follows from the data."
    )


@dataclass(frozen=True, kw_only=True)
class MethodSettings(GuardSettings, ControllerSettings):
    method: str = setting("gradient", "How the controller is found.", METHODS)


@dataclass(frozen=True, kw_only=True)
class UpdateSettings(Settings):
    updates: int | None = setting(
        None, "Updates to make. By default it grows with the task.", between=(1, 10**7)
    )


@dataclass(frozen=True, kw_only=True)
class FitSettings(UpdateSettings, ModelSettings):
    signs: Mapping[str, int] | None = setting(
        None, "Known signs of steady gains, such as {'heater->T': 1}."
    )


@dataclass(frozen=True, kw_only=True)
class ControlSettings(UpdateSettings, MethodSettings):
    track: Sequence[str] | None = setting(None, "States that should follow set points.")
    reward: str | Callable[..., Any] | None = setting(
        None, "What to maximise: an expression over the columns."
    )
    bounds: Mapping[str, Range] | None = setting(None, "The range of each action.")
    rates: Mapping[str, float] | None = setting(None, "The most an action may change in one step.")
    levels: Mapping[str, Sequence[float]] | None = setting(
        None, "The only values that an action can take, such as 0 and 1 for a relay."
    )
    dwell: Mapping[str, int | tuple[int, int]] | None = setting(
        None, "The fewest rows between two switches, or a pair: the fewest on, and off."
    )
    limits: Mapping[str, Limit] | None = setting(
        None, "Ranges that states must stay within. An end may name a schedule."
    )
    preview: int = setting(
        0, "Coming rows of the known columns that it is shown.", between=(0, LONGEST_PREVIEW)
    )
    settle: float | None = setting(None, "The wanted settling time, in rows.")
    weights: Mapping[str, float] | None = setting(
        None, "How much a tracked state's error, or an action's movement, counts."
    )
    watch: bool = setting(True, "Take a rig's reading for bad if it jumps or sticks.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(MethodSettings, OnlineSettings, BudgetSettings):
    reward: str | Callable[..., Any] | None = setting(
        None, "What to maximise in place of the environment's reward.", methods=METHODS[:1]
    )
    limits: Mapping[str, Range] | None = setting(
        None, "Ranges that states must stay within, also while learning.", methods=METHODS[:1]
    )
    realtime: bool = setting(
        False, "Learn beside acting, so that the environment never waits.", methods=METHODS[:1]
    )


@dataclass(frozen=True, kw_only=True)
class CompareSettings(OnlineSettings, EnvironmentSettings):
    seed: int = setting(0, "The first seed. The others count up from it.", between=(0, 2**62))
    methods: Sequence[str] = setting(METHODS, "The methods to compare.")
    seeds: int = setting(5, "Runs of each method.", between=(1, 1000))
    steps: int | Mapping[str, int] | None = setting(
        None, "Real steps in a run, for all methods or by method. By default each has its own."
    )
    episodes: int = setting(10, "Test episodes behind each score.", between=(1, 10**6))
    jobs: int | None = setting(
        None, "Runs at once. By default one for each core.", between=(1, 10**4)
    )
    ray: bool = setting(False, "Run on the Ray cluster that is up here, or at RAY_ADDRESS.")
