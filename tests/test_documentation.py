"""The code in the README, the docs and the examples runs."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import sparse_problem

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]

# The largest relative error that each example may print first.
EXAMPLES = {
    "sparse_regression": 25,
    "trace_regression": 5,
    "matrix_completion": 20,
    "sign_vector": 20,
    "orthogonal_matrix": 30,
    "demixing": 3,
    "covariance": 20,
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            exec(block, names)
    assert "gi" in names


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_recovers_its_truth_and_draws_it(name, run):
    assert float(re.search(r"error ([\d.]+)%", run(name))[1]) < EXAMPLES[name]
    assert Path(f"{name}.png").stat().st_size > 1000


@pytest.mark.simulation
@pytest.mark.parametrize(
    ("name", "ours", "baselines", "share"),
    [
        ("tuned_lambda", 0, [1], 1.0),
        ("learned_measurements", 2, [0, 1], 0.9),
        ("predicted_lambda", 0, [1, 2], 0.9),
        ("learned_steps", 0, [1], 0.5),
    ],
)
def test_example_trains_past_its_baselines(name, ours, baselines, share, run):
    errors = [float(error) for error in re.findall(r"error ([\d.]+)", run(name, "--quick"))]
    assert errors[ours] < share * min(errors[k] for k in baselines)
    assert Path(f"{name}.png").stat().st_size > 1000


def test_demo_lowers_the_error_and_finds_body_mass(run):
    printed = run("demo")
    errors = [float(error) for error in re.findall(r"step.*error (\S+)", printed)]
    # The search does as well as the cross-validation curve, which centres each fold by itself.
    assert errors[-1] < errors[0]
    assert errors[-1] < 1.01 * float(re.search(r"held-out squared error ([\d.]+)", printed)[1])
    assert re.search(r"Holm p\nbmi ", printed)


def test_demo_reads_a_file(run):
    X, y, theta = sparse_problem(60, 90, 2)
    np.savez("data.npz", X=X, y=y, X_cols=[f"gene{j}" for j in range(90)])
    table = run("demo", "data.npz").split("Holm p\n")[1].splitlines()
    assert {line.split()[0] for line in table[:2]} == {f"gene{j}" for j in theta.nonzero()[:, 0]}


@pytest.mark.simulation
def test_the_correlation_lowers_the_held_out_error(run):
    ours, *others = map(float, re.findall(r"error ([\d.]+)", run("several_responses")))
    assert len(others) == 4 and ours < min(others)


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["page"]()
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == written, (
        "run scripts/reference.py"
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
