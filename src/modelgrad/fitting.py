"""`fit`: a model from what `collect` or `read` returned."""

from typing import Any

from modelgrad.compute.runtime import Random, choose_device, learning
from modelgrad.data.trajectories import Trajectories
from modelgrad.errors import InputError
from modelgrad.model import Model
from modelgrad.models.selection import FEWEST_STEPS, fit_environment, widest_layer
from modelgrad.settings import FitSettings


@learning()
def fit(data: Trajectories, **options: Any) -> Model:
    """Learn a model from what `collect` or `read` returned. Options: see `FitSettings`."""
    settings = FitSettings.of(options)
    if not isinstance(data, Trajectories):
        raise InputError(f"fit takes what collect or read returns, not a {type(data).__name__}.")
    notes: list[str] = []
    if data.signals.interface is None and data.steps >= FEWEST_STEPS:
        from modelgrad.identification.screening import screen

        data, notes = screen(data)
    if data.steps < FEWEST_STEPS:
        need = f"Too few rows: fit needs {FEWEST_STEPS} steps, and has {data.steps}."
        raise InputError(" ".join([need, *notes]))
    width = widest_layer(data.signals, settings)
    random = Random(settings.seed, choose_device(settings.device, width))
    with learning(settings.eager):
        if data.signals.interface is None:
            from modelgrad.identification.estimation import identify

            ensemble, metrics = identify(data, settings, random)
        else:
            fitter = fit_environment(data, settings, random)
            ensemble, metrics = fitter.model, fitter.metrics
    findings = [{"stage": "note", "text": text} for text in notes]
    return Model(ensemble.snapshot(), vars(settings), [*findings, *metrics])
