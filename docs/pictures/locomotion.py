"""Draw the locomotion curves from the file that `benchmarks/learning.py --curves` wrote.

python docs/pictures/locomotion.py curves.jsonl
"""

import json
import sys
from pathlib import Path

from modelgrad.report.content import COLOURS, Figure, Mark, Plot
from modelgrad.report.drawing import write_picture

# Each task's title, a return, and the thousands of steps that published methods take to reach it.
PUBLISHED = {
    "hopper": ("Hopper", 3000, {"DHMBPO": 30, "MBPO": 70}),
    "cheetah": ("HalfCheetah", 8000, {"DHMBPO": 60, "MBPO": 55}),
    "walker": ("Walker2d", 4000, {"DHMBPO": 50, "MBPO": 150}),
}


def plot(task: str, runs: list[dict]) -> Plot:
    title, level, methods = PUBLISHED[task]
    marks = [
        Mark("line", [p["steps"] / 1000 for p in c], [p["score"] for p in c], "modelgrad, v5")
        for c in (run["curve"] for run in runs if run["task"] == task)
    ]
    for (name, steps), colour in zip(methods.items(), COLOURS[1:], strict=False):
        marks.append(Mark("cross", [steps], [level], f"{name}, v4", colour))
    return Plot(title, "Real steps, in thousands", marks)


if __name__ == "__main__":
    lines = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    figure = Figure("", [plot(task, lines) for task in PUBLISHED])
    write_picture(Path(__file__).with_suffix(".png"), figure, across=3)
