"""Write docs/reference.md from the docstrings. Run it with .venv/bin/python."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torchgeo_inv as gi  # noqa: E402
from torchgeo_inv.alternation import History  # noqa: E402
from torchgeo_inv.layers import Estimator  # noqa: E402
from torchgeo_inv.sklearn import AtomicRegressor  # noqa: E402

_INTERNAL = {"extra_repr", "prepared", "matvec", "rmatvec", "columns", "squares", "agreed"}


def signature(thing):
    """The parameters with their defaults, and without annotations."""
    own = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in own if p.name != "self" and p.name[0] != "_"]
    return "()" if any(p.kind is p.VAR_POSITIONAL for p in bare) else str(inspect.Signature(bare))


def markdown(doc):
    """A docstring with its lists of arguments as lists, and its example as a block."""
    blocks = []
    for block in re.split(r"\n\n(?=\S)", inspect.cleandoc(doc)):
        title, _, body = block.partition("\n")
        body = textwrap.dedent(body)
        if title == "Example:":
            block = f"```pycon\n{body}\n```"
        elif title in ("Args:", "Attributes:"):
            block = re.sub(r"(?m)^(\w+):", r"- `\1`:", body)
        blocks.append(block)
    return "\n\n".join(blocks)


def entry(name, thing):
    """A heading, the signature, the docstring, and a line for each documented member."""
    lines = [f"### {name}", f"`{name}{signature(thing)}`", markdown(thing.__doc__)]
    if not inspect.isclass(thing) or issubclass(thing, Exception):
        return lines
    members = []
    for key, member in vars(thing).items():
        known = isinstance(member, property) or inspect.isfunction(member)
        if known and member.__doc__ and key[0] != "_" and key not in _INTERNAL:
            call = "" if isinstance(member, property) else signature(member)
            text = textwrap.indent(markdown(member.__doc__), "  ").lstrip()
            members.append(f"- `.{key}{call}`: {text}")
    return lines + ["\n".join(members)] * bool(members)


def page():
    """The whole reference."""
    public = {f"gi.{name}": getattr(gi, name) for name in gi.__all__ if name != "geometry"}
    public |= {"Estimator": Estimator, "History": History}
    sections = {
        "Package": {k: v for k, v in public.items() if v is not gi.ConvergenceError},
        "Geometry": {f"gi.geometry.{k}": getattr(gi.geometry, k) for k in gi.geometry.__all__},
        "scikit-learn": {"torchgeo_inv.sklearn.AtomicRegressor": AtomicRegressor},
    }
    lines = ["# Reference", "`scripts/reference.py` writes this page from the docstrings."]
    for title, things in sections.items():
        lines.append(f"## {title}")
        for name in sorted(things, key=lambda name: name.rpartition(".")[2].lower()):
            lines += entry(name, things[name])
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "reference.md").write_text(page(), "utf-8")
