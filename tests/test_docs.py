"""The docs' code runs, their links lead somewhere, and their signatures, features and figures are the real ones."""

import ast
import datetime
import inspect
import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import npu_paged_ops
from benchmarks import report
from docs import features
from npu_paged_ops.testing import SupportedDevices
from tests.test_distributed import LOOPBACK, RANKS

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
ON_AN_NPU, ON_RANKS = "docs/ascend.md", "docs/distributed.md"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language="python"):
    """Each is padded to its place on the page, so that a traceback shows the right line."""
    text = read(page)
    fences = [fence for fence in FENCE.finditer(text) if fence[1] == language]
    return ["\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2]) for fence in fences]


def run(page):
    names = {}
    assert blocks(page)
    for code in blocks(page):
        assert re.search(r"^ *(assert |torch\.testing\.assert_)", code, re.MULTILINE), f"{page}: a block checks nothing"
        exec(compile(code, ROOT / page, "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in (ON_AN_NPU, ON_RANKS)])
def test_code(page):
    run(page)


def test_the_readme_computes_causal_attention():
    names = run("README.md")
    q, k, v = (names[name].transpose(0, 1).double() for name in ("query", "key", "value"))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(names["out"], expected.transpose(0, 1).float())


@pytest.mark.ascend
@SupportedDevices(["Ascend910B"])
@pytest.mark.parametrize("page", [ON_AN_NPU, "tests/released/ascend.md"])
def test_code_on_an_npu(request, page):
    from npu_paged_ops import atb

    request.addfinalizer(atb.restore)
    run(page)


def run_as_rank(rank, page, store):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=120), world_size=RANKS, rank=rank)
    run(page)
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(page, folder):
    torch.multiprocessing.spawn(run_as_rank, (page, folder / "store"), nprocs=RANKS)


def test_code_on_two_ranks(tmp_path):
    run_on_ranks(ON_RANKS, tmp_path)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", FENCE.sub("", read(page)))
    assert [link for link in links if not resolves(link)] == []


def test_every_page_is_listed_for_users_or_for_contributors():
    lists = read("README.md") + read("CONTRIBUTING.md")
    assert [page for page in PAGES[1:] if f"]({page})" not in lists] == []


def test_the_changelog_has_this_version():
    assert f"\n## {npu_paged_ops.__version__}\n" in read("CHANGELOG.md")


@pytest.mark.compiler  # for the runs that have Triton
def test_the_features_are_those_that_the_backends_declare():
    pytest.importorskip("triton", minversion="3.6")
    assert read("README.md") == features.render(), "README.md is out of date: run docs/features.py"


def test_a_new_option_shows_in_the_table_of_features_and_a_new_operator_needs_a_row():
    served = dict.fromkeys(features.COLUMNS, features.declared("CPU"))
    table = features.table(served | {"CPU": served["CPU"] | {("mla_decode", "made_up")}})
    assert "| `mla_decode` | tested | tested on an H200; lacks `made_up` | simulated only; lacks `made_up` |" in table
    with pytest.raises(ValueError, match="made_up"):
        features.table(served | {"CPU": served["CPU"] | {("made_up", "")}})


def test_the_api_page_has_the_functions_signatures():
    """Its OPTIONS stands for the table of options, and `kv_layout`. The order of keywords does not matter."""
    table = re.search(r"^\| Option \| Default \|.*?\n\n", read("docs/api.md"), re.DOTALL | re.MULTILINE)[0]
    options = ["kv_layout='NHD'"]
    for names, default in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE):
        default = "None" if default == "`D ** -0.5`" else default.strip("`")
        options += [f"{name}={default}" for name in re.findall(r"`(\w+)`", names)]

    def parameters(text):
        arguments = ast.parse(f"def f{text}: ...").body[0].args
        positional, _, keywords = ast.unparse(arguments).partition(", *, ")
        return positional, sorted(keywords.split(", "))

    def actual(name):
        plain = inspect.signature(getattr(npu_paged_ops, name)).parameters.values()
        return parameters(inspect.Signature([p.replace(annotation=p.empty) for p in plain]))

    listed = dict(re.findall(r"^(\w+)(\(.*?\))", blocks("docs/api.md", "text")[0], re.DOTALL | re.MULTILINE))
    assert sorted(listed) == sorted(npu_paged_ops.__all__)
    del listed["use_backend"]  # shown by its values
    for name, text in listed.items():
        assert parameters(text.replace("OPTIONS", ", ".join(options))) == actual(name), name


def test_the_figures_are_those_of_the_raw_rows():
    for path, text in report.render().items():
        assert read(path) == text, f"{path.name} is out of date: run python -m benchmarks.report"


def test_the_readmes_prose_quotes_the_raw_rows():
    prose = " ".join(read("README.md").split())
    for quote in report.quotes():
        assert quote in prose, f"README.md is out of date: it should say {quote!r}"
