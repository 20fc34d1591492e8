"""Fitting a model to a log from a rig."""

from modelgrad.compute.runtime import Random
from modelgrad.data.trajectories import Trajectories
from modelgrad.models.dynamics import Architecture
from modelgrad.models.fitting import Fitter
from modelgrad.models.model import Model
from modelgrad.settings import FitSettings


def identify(data: Trajectories, settings: FitSettings, random: Random) -> Model:
    stretch = min(data.steps // 8, 200)
    architecture = Architecture("rnn", settings.members, settings.width or 32, stretch, 10, 4, 40)
    fitter = Fitter(Model(data, architecture, random.weights), random, batch=16, rate=4e-3)
    fitter.learn(settings.updates or 3000)
    return fitter.model
