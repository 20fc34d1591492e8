"""Sections to one HTML file."""

import uuid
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
    page = _render("page", title=title, subtitle=subtitle, sections=sections)
    storage.write_text(path, page)


def fragment(section: Section) -> str:
    """One section with its style, to stand within another page. Its ids are its own."""
    return _render("notebook", section=section, name=f"modelgrad-{uuid.uuid4().hex}")


def _render(template: str, **content: object) -> str:
    page = _TEMPLATES.get_template(f"{template}.html.jinja")
    return page.render(**content, drawing=drawing, number=number)
