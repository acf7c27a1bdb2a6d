"""The manual's examples run, and CI runs the README's test command."""

import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


# tests/gpu runs the page that needs a GPU.
@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks and page != "gpu.md"])
def test_examples_run_with_no_error_or_warning(page):
    matplotlib.use("agg")
    exec("\n".join(EXAMPLES[page]), names := {})
    assert "fo" in names


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*pytest.*$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()
