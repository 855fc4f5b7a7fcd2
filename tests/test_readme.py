"""The README repeats the benchmark pages' figures, and must agree with them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_readme_figures_match_benchmark_pages():
    claims = (ROOT / "README.md").read_text().split("## How good it is")[1].split("## Limits")[0]
    lineages, fbsde = ((ROOT / f"docs/benchmarks/{page}.md").read_text() for page in ("lineages", "fbsde"))
    rows, distances = re.findall(r"^\|.*", claims, re.MULTILINE), re.findall(r"\b0\.\d{3}\b", claims)
    assert rows
    assert distances
    assert [row for row in rows if row not in lineages] == []
    assert [figure for figure in distances if figure not in fbsde] == []
