"""The manual agrees with the code. Run this file to rewrite the table of measures from their declarations."""

import re
from pathlib import Path

import gpuprox as gp

PAGE = Path(__file__).parents[1] / "docs" / "measures.md"
HEADER = "| name | dissimilarity | range | axioms | unchanged by | takes |\n| --- | --- | --- | --- | --- | --- |\n"
AXIOMS = {"nonnegative": "N", "zero_diagonal": "Z", "identity": "I", "symmetric": "S", "triangle": "T"}


def line(measure):
    takes = [*(f"`{option}`" for option in measure.options), *sorted(measure.accepts & {"omit", "sparse"})]
    cells = (
        ", ".join(f"`{name}`" for name in (measure.name, *measure.aliases)),
        measure.formula.replace("|", r"\|"),
        " to ".join(f"{end:.3g}".replace("inf", "∞").replace("-", "−") for end in measure.bounds),
        " ".join(letter for axiom, letter in AXIOMS.items() if axiom in measure.axioms),
        ", ".join(sorted(name.replace("_", " ") for name in measure.invariances)),
        ", ".join(takes + ["similarity"] * bool(measure.similarity)),
    )
    return f"| {' | '.join(cells)} |\n"


def current_page():
    table = HEADER + "".join(map(line, gp.measures().values()))
    return re.sub(r"^\| name \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text("utf-8"), count=1, flags=re.MULTILINE)


def test_the_table_is_current():
    assert HEADER in current_page() == PAGE.read_text("utf-8")


def test_the_index_has_every_public_name():
    listed = set(re.findall(r"`(\w+)`", PAGE.with_name("index.md").read_text("utf-8")))
    assert {*gp.__all__, *gp.features.__all__} - listed == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGE.parent.glob("*.md"), *PAGE.parents[1].glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
