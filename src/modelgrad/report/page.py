"""Sections to one HTML file."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from modelgrad import storage
from modelgrad.report import drawing
from modelgrad.report.content import Section
from modelgrad.wording import number

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(
    path: storage.PathLike, title: str, subtitle: str, sections: Sequence[Section]
) -> None:
    page = _TEMPLATES.get_template("page.html.jinja").render(
        title=title, subtitle=subtitle, sections=sections, drawing=drawing, number=number
    )
    storage.write_text(path, page)
