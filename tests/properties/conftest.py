import collections

import pytest

pytest.register_assert_rewrite("tests.properties.judges")


def pytest_terminal_summary(terminalreporter):
    """Counts the calls that passed. Two that differ only in their data count once."""
    calls = collections.defaultdict(set)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in getattr(report, "user_properties", ()):
            if name == "passed_calls":
                backend, kind, operator, digests = value
                calls[backend, kind].update((operator, digest) for digest in digests)
    for (backend, kind), distinct in sorted(calls.items()):
        counts = sorted(collections.Counter(operator for operator, _ in distinct).items())
        each = ", ".join(f"{operator} {count}" for operator, count in counts)
        terminalreporter.line(f"{backend}: {len(distinct)} distinct {kind} calls passed ({each})")
