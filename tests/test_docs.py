"""The manual's references match the code, and its links lead somewhere."""

import json
import re
from typing import get_args, get_origin

import pytest
from pydantic import BaseModel

from router import Config
from router.scheduling import Profile
from tests.manual import PAGES, README, ROOT


def section_in(annotation):
    """Return the model of the config section that a field's type holds, or None if it holds plain values."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    sections = filter(None, map(section_in, get_args(annotation)))
    return next(sections, None)


def entry_suffix(annotation):
    """Return how the reference writes one entry of a field: `models.NAME`, `workers[]` or just `limits`."""
    if get_origin(annotation) is dict:
        return ".NAME"
    return "[]" if "list" in str(annotation) else ""


def config_fields(model=Config, prefix=""):
    """Yield each key that the reference must list, with its field."""
    for name, field in model.model_fields.items():
        section = section_in(field.annotation)
        if field.description or not section:
            yield prefix + name, field
        if section and name != "aggregators":  # its entries are those of `workers`
            yield from config_fields(section, f"{prefix}{name}{entry_suffix(field.annotation)}.")


def reference_row(key, field):
    if field.is_required():
        default = "required"
    elif field.default in (None, "", [], {}):
        default = "none"
    else:
        default = "`" + json.dumps(field.default).replace('"', "") + "`"
    return f"| `{key}` | {default} | {field.description} |"


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_config_reference_has_every_key_with_its_default_and_meaning():
    reference = (ROOT / "docs/configuration.md").read_text().partition("\n## Settings")[2]
    listed = [line for line in reference.splitlines() if line.startswith("| `")]
    assert sorted(listed) == sorted(reference_row(key, field) for key, field in config_fields())


def test_the_profile_reference_has_every_key_too():
    page = (ROOT / "docs/workbench.md").read_text()
    rows = [reference_row(key, field) for key, field in Profile.model_fields.items()]
    assert [row for row in rows if row not in page] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors_of(target), link


@pytest.mark.parametrize("page", [page for page in PAGES if page != README], ids=lambda page: page.name)
def test_the_readme_lists_a_page_by_its_title(page):
    title = page.read_text().splitlines()[0].removeprefix("# ")
    index = README.read_text().partition("\n## Manual")[2]
    assert f"[{title}](docs/{page.name})" in index
