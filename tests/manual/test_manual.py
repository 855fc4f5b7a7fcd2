"""Run every example, code block, notebook and script of the manual: `pytest tests/manual`."""

import doctest
import re
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import anndata as ad
import nbclient
import nbformat
import numpy as np
import pytest
import scanpy as sc

import cellsde as cs

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_CODE = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if CODE_BLOCK_PATTERN.search(page.read_text())
]
PUBLIC_FUNCTIONS = [
    f"{name}.{function}" for name in ("pp", "tl", "pl", "get", "datasets") for function in getattr(cs, name).__all__
]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_is_listed_and_its_example_runs(name, fbsde):
    assert re.search(rf"^\s+{name}$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    module, function = name.split(".")
    text, namespace = getattr(getattr(cs, module), function).__doc__, {"cs": cs, "sc": sc, "np": np, "adata": fbsde}
    example = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
    assert example.examples
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("name", cs.pl.__all__)
def test_plot_function_appears_in_gallery(name):
    assert f"cs.pl.{name}(" in (ROOT / "docs/gallery.md").read_text()


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_code_blocks_run(page, fbsde):
    """A page that does not define `adata` uses the fitted differentiation, as the docstring examples do."""
    namespace = {"cs": cs, "sc": sc, "np": np, "adata": fbsde}
    for block in CODE_BLOCK_PATTERN.findall(page.read_text()):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_reproduces_stored_image_count(path, monkeypatch, published_data_directory):
    def count_images(notebook):
        return sum(
            "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
        )

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored_count = count_images(notebook)
    assert 0 < stored_count == count_images(nbclient.execute(notebook, timeout=600))


@pytest.mark.parametrize("input_format", ["counts", "cellxgene"])
def test_pipeline_writes_fitted_h5ad_and_figures(input_format):
    adata, arguments = cs.datasets.differentiation(600), ["day", "out"]
    if input_format == "cellxgene":
        adata.var["feature_name"], adata.var_names = adata.var_names, [f"ENSG{i:011}" for i in range(adata.n_vars)]
        adata.raw, adata.X = adata.copy(), adata.X.log1p()
        stages = [f"{day + 9:g}th week post-fertilization stage" for day in adata.obs["day"]]
        adata.obs["development_stage"] = ["unknown", *stages[1:]]
        arguments = ["development_stage", "out", "--leave-out", "unknown"]
    adata.write_h5ad("counts.h5ad")
    subprocess.run([sys.executable, ROOT / "tutorials/pipeline.py", "counts.h5ad", *arguments], check=True)
    assert cs.get.model(ad.read_h5ad("out/fitted.h5ad")).converged
    assert len(list(Path("out").glob("*.pdf"))) >= 2


def test_package_description_has_no_relative_links():
    description = metadata("cellsde").json["description"]
    assert "import cellsde as cs" in description
    assert not re.findall(r'(?:\]\(|src=")(?!https://)\S+', description)
