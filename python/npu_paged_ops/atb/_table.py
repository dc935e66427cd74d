"""This namespace's part of the table of adapters."""

import functools

from npu_paged_ops._adapters._table import TABLE, Entry

ADAPTERS = TABLE["atb"]
adapter = functools.partial(Entry, "atb")
