"""Writes this folder's data from a checkout of the release.

PYTHONPATH=CHECKOUT/python python -m tests.released.record
"""

import json
import tempfile
from pathlib import Path

import npu_paged_ops
from tests.released import surface
from tests.test_docs import FENCE


def record(checkout, folder):
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        examples = [fence[0] for fence in FENCE.finditer(page.read_text("utf-8")) if fence[1] == "python"]
        if examples:
            (folder / page.name).write_text("\n\n".join(examples) + "\n", "utf-8")
    parts = (surface.names, surface.signatures, surface.schemas, surface.flags, surface.variables)
    with tempfile.TemporaryDirectory() as scratch:
        data = {part.__name__: part() for part in parts} | {"stand_in": surface.stand_in(scratch)}
    (folder / "surface.json").write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(npu_paged_ops.__file__).parents[2], Path(__file__).parent)
