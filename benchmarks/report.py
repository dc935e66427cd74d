"""Rewrites the docs' measured figures and the chart from benchmarks/results/: `python -m benchmarks.report`.

A page holds each part between `<!-- report: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import chart, in_vllm, peers, problems, sparse
from benchmarks.rows import ROWS

ROOT = Path(__file__).resolve().parents[1]
_PAGES = ("README.md", "docs/benchmarks.md", "docs/engine.md", "docs/vllm.md")
_PART = re.compile(r"<!-- report: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
# Each group of rows, and the letters that begin their names.
_CORE = {
    "Decode": "dx",
    "Prefill": "py",
    "Prefill options": "o",
    "MLA": "m",
    "MLA heads": "n",
    "Cache and RoPE": "fgrw",
}
_FURTHER = {
    "Float8": "e", "Unpaged": "uv", "Head sizes": "h", "Small pages": "s", "Trees, prefixes": "ct",
    "Mixed batches": "l",
}  # fmt: skip
_SPARSE = {"Float8 MLA": "q", "Sparse MLA": "k", "Indexer": "i"}

Record = dict[str, Any]  # one line of a results file: a row at one page size
Columns = dict[str, Callable[[Record], str]]


def _read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _by(key: Callable[[Record], str], records: Iterable[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for r in records:
        groups.setdefault(key(r), []).append(r)
    return groups


def _rows(records: Iterable[Record]) -> dict[str, list[Record]]:
    return _by(lambda r: r["row"], records)


def _variants(records: list[Record], suffix: str) -> list[Record]:
    """Rows whose name ends in `suffix`, a pattern. Each gets as "plain" the record that it is to be compared with."""
    known = {(r["row"], r["page"]): r for r in records}
    matches = ((r, re.fullmatch(f"(.+?){suffix}", r["row"])) for r in records)
    return [r | {"plain": known[match[1], r["page"]]} for r, match in matches if match]


def _ours(r: Record) -> float:
    return r["us"]["ours"]


def _peers(times: dict[str, float]) -> dict[str, float]:
    """Each peer at its best setting, which is what follows the comma in its name."""
    slowest_first = sorted(times.items(), key=lambda item: -item[1])
    return {name.partition(",")[0]: us for name, us in slowest_first if not name.startswith("ours")}


def _best(r: Record) -> tuple[str, float]:
    return min(_peers(r["us"]).items(), key=lambda item: item[1])


def _ratio(r: Record) -> float:
    return _best(r)[1] / _ours(r)


def _markdown(headings: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *body])


def _table(records: Iterable[Record], columns: Columns) -> str:
    """A line for each row. A cell has a figure for each page size, or just one if they agree."""

    def cell(texts: list[str]) -> str:
        return texts[0] if len(set(texts)) == 1 else " / ".join(texts)

    columns = {"Row": lambda r: r["row"], "Work": lambda r: r["work"], **columns}
    return _markdown(columns, ([cell(list(map(f, row))) for f in columns.values()] for row in _rows(records).values()))


def _machine(r: Record) -> str:
    return f"{r['device']}, torch {r['versions']['torch']}, Triton {r['versions']['triton']}"


def _groups(records: list[Record]) -> dict[str, list[Record]]:
    """The rows that have peers, by heading, each sorted by name."""
    timed = sorted((r for r in records if _peers(r["us"])), key=lambda r: (r["row"][0], int(r["row"][1:])))
    return {heading: [r for r in timed if r["row"][0] in letters] for heading, letters in (_CORE | _FURTHER).items()}


def _sparse_groups(records: list[Record]) -> dict[str, list[Record]]:
    for r in records:
        r["logits_us"] = r["us"].pop(sparse.LOGITS_ALONE, None)
        work = sparse.Work(*(r[field] for field in sparse.Work._fields))
        r["work"], r["counts"] = work.describe(), work.counts
    records.sort(key=lambda r: r["row"])
    return {heading: [r for r in records if r["row"][0] == letter] for heading, letter in _SPARSE.items()}


def _chart(title: str, groups: dict[str, list[Record]], headings: Iterable[str]) -> str:
    return chart.draw(
        title,
        "Above 1x (blue) we are faster, and below it (orange) slower. One bar for each page size. Logarithmic axis.",
        {x: {name: list(map(_ratio, row)) for name, row in _rows(groups[x]).items()} for x in headings},
    )


def _headline(groups: dict[str, list[Record]]) -> str:
    lines = []
    for heading, group in groups.items():
        records = [r for r in group if r.get("counts", True)]
        ratios = list(map(_ratio, records))
        best, worst = (f"{_ratio(r):.2f}x ({r['row']})" for r in (max(records, key=_ratio), min(records, key=_ratio)))
        slower = f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
        lines.append([heading, f"**{geometric_mean(ratios):.2f}x**", best, worst, slower])
    return _markdown(["Work", "Geometric mean", "Best", "Worst", "Cases where we are slower"], lines)


def _setup(records: list[Record]) -> str:
    plain = [r for r in records if "-" not in r["row"]]
    absent: dict[str, list[str]] = {}
    for name, row in sorted(_rows(plain).items()):
        tried = _peers(dict.fromkeys(peers.of(ROWS[name]), 0))
        for peer in sorted(tried.keys() - {peer for r in row for peer in _peers(r["us"])}):
            absent.setdefault(peer, []).append(name)
    units = {"read_gb_s": "GB/s read", "copy_gb_s": "GB/s copied", "matmul_tflop_s": "TFLOP/s"}
    measured = {unit: [r["ceilings"][name] for r in plain] for name, unit in units.items()}
    rates = ", ".join(f"{min(x)} to {max(x)} {unit}" for unit, x in measured.items())
    lines = [
        ["Machine", f"{_machine(plain[0])}, FlashInfer {plain[0]['versions']['flashinfer-python']}"],
        ["Rates behind the ceiling", rates],
        *([f"Rows that {peer} could not run", ", ".join(names)] for peer, names in absent.items()),
    ]
    return _markdown(["These runs", ""], lines)


_BESIDE_THE_BEST: Columns = {
    "Ours, us": lambda r: f"{_ours(r):.1f}",
    "Best peer, us": lambda r: f"{_best(r)[1]:.1f}",
    "Which": lambda r: _best(r)[0].removeprefix("FlashInfer "),
    "Ratio": lambda r: f"**{_ratio(r):.2f}**",
}


def _sparse(records: list[Record]) -> str:
    columns: Columns = {
        "Ours over logits alone": lambda r: f"{_ours(r) / r['logits_us']:.2f}" if r["logits_us"] else "",
        "Scratch, MB": lambda r: f"{r['scratch_bytes'] / 1e6:.1f}",
    }
    return _table(records, _BESIDE_THE_BEST | columns)


def _against_peers(records: list[Record], flops: bool = False) -> str:
    columns: Columns = _BESIDE_THE_BEST | {"Of the ceiling": lambda r: f"{r['least_us'] / _ours(r):.0%}"}
    if flops:
        columns["TFLOP/s"] = lambda r: f"{problems.build(ROWS[r['row']], r['page'], 'cpu').flops / _ours(r) / 1e6:.0f}"
    return _table(records, columns)


def _against_plain(records: list[Record]) -> str:
    columns: Columns = {
        "Without, us": lambda r: f"{_ours(r['plain']):.1f}",
        "With, us": lambda r: f"{_ours(r):.1f}",
        "Times as long": lambda r: f"{_ours(r) / _ours(r['plain']):.2f}",
    }
    return _table(records, columns)


def _tritons(records: list[Record]) -> str:
    times = {(r["versions"]["triton"], r["row"], r["page"]): _ours(r) for r in records}

    def column(release: str) -> Callable[[Record], str]:
        return lambda r: f"{times[release, r['row'], r['page']]:.1f}"

    oldest = [r for r in records if r["versions"] == records[0]["versions"]]
    return _table(oldest, {f"Triton {release}": column(release) for release, _, _ in times})


def _portable(records: list[Record]) -> str:
    columns: Columns = {
        "Portable kernel, us": lambda r: f"{_ours(r):.1f}",
        "Hopper kernel, us": lambda r: f"{_ours(r['plain']):.1f}",
        "Best peer, us": lambda r: f"{_best(r['plain'])[1]:.1f}",
        "Ratio, portable": lambda r: f"**{_best(r['plain'])[1] / _ours(r):.2f}**",
    }
    return _table(records, columns)


def _scale(records: list[Record]) -> str:
    def scratch_growth(r: Record) -> str:
        before, after = r["plain"]["scratch_bytes"], r["scratch_bytes"]
        return f"{after / before:.2f}x" if before else "from none" if after else "none"

    columns: Columns = {
        "Time, ms": lambda r: f"{_ours(r) / 1e3:.2f}",
        "Scratch, MB": lambda r: f"{r['scratch_bytes'] / 1e6:.1f}",
        "Work grows": lambda r: f"{r['growth']:.1f}x",
        "Time grows": lambda r: f"{_ours(r) / _ours(r['plain']):.1f}x",
        "Scratch grows": scratch_growth,
    }
    return _table(_variants(records, "-x10"), columns)


def _host(records: list[Record]) -> str:
    firsts = [row[0] for row in _rows(r for r in records if "host_us" in r and "-" not in r["row"]).values()]
    times = {r["row"]: {"Ours": r["host_us"]["ours"], **dict(sorted(_peers(r["host_us"]).items()))} for r in firsts}
    names = list(dict.fromkeys(name for row in times.values() for name in row))
    lines = ([row, *(f"{us[name]:.0f}" if name in us else "" for name in names)] for row, us in times.items())
    return _markdown(["Row", *names], lines)


def _cold_start(records: list[Record]) -> str:
    return _markdown(["Release", "Seconds", "GPU"], ([r["code"], str(r["seconds"]), r["device"]] for r in records))


def _adapters(records: list[Record]) -> str:
    def cost(field: str, name: str) -> Callable[[Record], str]:
        return lambda r: f"{r[field][name] / r[field]['ours']:.2f}" if name in r.get(field, ()) else ""

    columns: Columns = {"`atb`": cost("us", "ours, atb"), "`npu`": cost("queued_us", "ours, npu")}
    return _table((r for r in records if any(column(r) for column in columns.values())), columns)


def _cpu(records: list[Record]) -> str:
    columns: Columns = {
        "Operator": lambda r: r["kind"],
        "Reference, ms": lambda r: f"{_ours(r) / 1e3:.0f}",
        "Gather + SDPA, ms": lambda r: f"{_best(r)[1] / 1e3:.0f}",
    }
    return f"On {records[0]['device']}, with torch {records[0]['versions']['torch']}:\n\n{_table(records, columns)}"


def _engine(records: list[Record]) -> str:
    names = {"transformers": "`transformers`", "engine": "The engine", "engine, fp8 cache": "With `--kv-dtype fp8`"}
    speeds = {(r["batch"], r["contender"]): f"{r['tokens_per_second']:,.0f}" for r in records}
    lines = ([str(batch), *(speeds[batch, name] for name in names)] for batch in sorted({r["batch"] for r in records}))
    where = f"{_machine(records[0])}, transformers {records[0]['versions']['transformers']}"
    return f"Tokens per second on {where}:\n\n{_markdown(['Batch', *names.values()], lines)}"


def _demo(records: list[Record]) -> str:
    lines = ([r["work"], str(r["tokens"]), *map(str, r["tokens_per_s"].values())] for r in records)
    where = f"{records[0]['device']}, with torch {records[0]['versions']['torch']}"
    return f"Tokens per second on {where}:\n\n{_markdown(['Work', 'Tokens', 'The engine', '`transformers`'], lines)}"


def _in_vllm(records: list[Record]) -> str:
    def cells(r: Record) -> list[str]:
        rates = (f"{rate:,.1f}" for rate in r["tokens_per_s"].values())
        return [r["part"], r["work"], *rates, *(f"**{gain:.2f}**" for gain in in_vllm.gains(r).values())]

    headings = ["Cache", "Work", "Our tokens/s", "`FLASH_ATTN`'s", "Ratio", "Ratio, attention alone"]
    return _markdown(headings, (cells(r) for r in records if "work" in r))


def _agreement(records: list[Record]) -> str:
    def cells(r: Record) -> list[str]:
        return [r["part"], r["of"], f"`{r['against']}`", *(f"{x:.4f}" for x in r["mean_error"].values())]

    headings = ["Part", "Mean difference of", "From", "Ours", "vLLM's Triton backend"]
    return _markdown(headings, (cells(r) for r in records if "of" in r))


def quotes(results: Path = ROOT / "benchmarks/results") -> list[str]:
    """The phrases with figures that the README's prose must hold. It has no markers there, so a test compares them."""
    groups = _groups(_read(results / "peers.jsonl"))
    decode, prefill, mla = (geometric_mean(map(_ratio, groups[x])) for x in ("Decode", "Prefill", "MLA"))
    gains = [in_vllm.gains(r) for r in _read(results / "in-vllm.jsonl") if "work" in r]
    percents, attention = [100 * (x["tokens/s"] - 1) for x in gains], [x["attention"] for x in gains]
    return [
        f"decode is {decode:.2f}x, prefill {prefill:.2f}x and MLA {mla:.2f}x",
        f"from {min(percents):.1f} to {max(percents):.0f}% more tokens a second",
        f"Attention itself is {min(attention):.2f} to {max(attention):.2f} times as fast",
    ]


def render(results: Path = ROOT / "benchmarks/results") -> dict[Path, str]:
    """What each page, and the chart, should hold."""
    dense = _read(results / "peers.jsonl")
    groups = _groups(dense) | _sparse_groups(_read(results / "sparse.jsonl"))
    parts = {
        "headline": _headline(groups),
        "setup": _setup(dense),
        "decode": _against_peers(groups["Decode"]),
        "prefill": _against_peers(groups["Prefill"], flops=True),
        "prefill_options": _against_peers(groups["Prefill options"], flops=True),
        "mla": _against_peers(groups["MLA"] + groups["MLA heads"], flops=True),
        "further": _against_peers([r for heading in _FURTHER for r in groups[heading]]),
        "sparse": _sparse(groups["Float8 MLA"] + groups["Sparse MLA"] + groups["Indexer"]),
        "cache": _against_peers(groups["Cache and RoPE"]),
        "options": _against_plain(_variants(dense, "-(?!portable|apart).+")),
        "portable": _portable(_variants(dense, "-portable")),
        "scale": _scale(_read(results / "scale.jsonl")),
        "adapters": _adapters(dense),
        "tritons": _tritons(_read(results / "tritons.jsonl")),
        "in_vllm": _in_vllm(_read(results / "in-vllm.jsonl")),
        "agreement": _agreement(_read(results / "in-vllm.jsonl")),
        "host": _host(dense),
        "cold_start": _cold_start(_read(results / "cold-start.jsonl")),
        "cpu": _cpu(_read(results / "cpu.jsonl")),
        "demo": _demo(_read(results / "demo.jsonl")),
        "engine": _engine(_read(results / "engine.jsonl")),
    }

    def fill(match: re.Match[str]) -> str:
        return "\n\n".join(filter(None, [f"<!-- report: {match[1]} -->", parts.pop(match[1]), "<!-- end -->"]))

    files = {ROOT / page: _PART.sub(fill, (ROOT / page).read_text()) for page in _PAGES}
    if parts:
        raise ValueError(f"no page has markers for {list(parts)}")
    title = f"Our speed over the fastest peer's, on an {dense[0]['device']}"
    files[ROOT / "docs/speed.svg"] = _chart(title, groups, (heading for heading in _CORE if heading != "MLA heads"))
    files[ROOT / "docs/speed-further.svg"] = _chart(title, groups, _FURTHER)
    return files


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
