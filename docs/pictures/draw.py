"""Draw the tutorial's pictures from the figures of its run's report.

Run the tutorial's four commands, then: python docs/pictures/draw.py runs/point
"""

import sys
from dataclasses import replace
from pathlib import Path

from PIL import Image

import modelgrad as mg
from modelgrad.report import paths, predictions, returns
from modelgrad.report.content import Figure, Section
from modelgrad.report.drawing import write_picture
from modelgrad.results import evidence_of


def joined(section: Section | None) -> Figure:
    assert section
    return Figure("", [plot for figure in section.figures for plot in figure.plots])


def main(folder: str) -> None:
    agent = mg.load(folder)
    run = evidence_of(agent)
    predicted = joined(predictions.trajectories(run))
    figures = {
        "predicted": replace(predicted, plots=predicted.plots[::2]),
        "errors": joined(predictions.errors(run)),
        "returns": joined(returns.returns(run)),
        "paths": joined(paths.paths(run)),
    }
    for name, figure in figures.items():
        path = Path(__file__).with_name(f"tutorial-{name}.png")
        write_picture(path, figure)
        Image.open(path).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path)


if __name__ == "__main__":
    main(sys.argv[1])
