"""What a page holds, as plain data. Every string is shown as text, never read as markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

# A figure with a plot for each column shows this many at most, and says so.
MOST_PLOTS = 8

# One meaning for each colour on every page. They stay apart for colour-blind readers.
REAL, MODEL, ACCENT, OTHER, MUTED = "#1f2933", "#1f6fde", "#e07b00", "#0f9d7a", "#98a2b0"
COLOURS = (MODEL, ACCENT, OTHER, "#b8468f", "#6d4fc2", REAL)


@dataclass(frozen=True)
class Mark:
    """Something drawn in a plot. A NaN leaves a gap, and a label puts it in the figure's key.

    A `band` lies between y[0] and y[1]. A `level` crosses the whole plot at one y, and has no x.
    """

    kind: Literal["line", "broad", "dashed", "faint", "dots", "cross", "band", "level"]
    x: ArrayLike
    y: ArrayLike
    label: str = ""
    colour: str = MODEL


@dataclass(frozen=True)
class Plot:
    # What the vertical axis shows, and what the horizontal one does.
    title: str
    x_label: str
    marks: Sequence[Mark]
    log_y: bool = False
    # Whether a unit is as long on one axis as on the other.
    equal_units: bool = False
    y_range: tuple[float | None, float | None] | None = None
    # Words in place of the numbers on the horizontal axis.
    x_names: Mapping[float, str] | None = None


@dataclass(frozen=True)
class Figure:
    """Plots that share a key, with a sentence or two on how to read them."""

    caption: str
    plots: Sequence[Plot]

    @property
    def key(self) -> list[Mark]:
        """One mark for each label."""
        marks = (mark for plot in self.plots for mark in plot.marks if mark.label)
        return list({mark.label: mark for mark in marks}.values())


class Badge(NamedTuple):
    text: str
    # "good", "caution", "unusable" or "plain".
    tone: str


Cell = str | float | Badge | None


@dataclass(frozen=True)
class Listing:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @property
    def wordy(self) -> bool:
        """Whether rows end in sentences, which a narrow screen gives a line of their own."""
        return any(isinstance(row[-1], str) and len(row[-1]) > 60 for row in self.rows)


@dataclass(frozen=True)
class Section:
    title: str
    # Paragraphs.
    text: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    table: Listing | None = None
    # Short named values, shown as tiles.
    facts: Mapping[str, Cell] = field(default_factory=dict)
    # Stands beside the title, and colours the section.
    badge: Badge | None = None
