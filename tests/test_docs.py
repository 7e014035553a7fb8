"""The table of measures comes from their declarations. Run this file to rewrite it."""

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


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
