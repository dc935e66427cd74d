"""Private. Prefill and MLA for sm_90, in Triton's Gluon dialect.

A call is three launches. `_work_list` orders the batch and decides what to split; one persistent program an SM
(`_prefill` or `_mla`) then works through that list; `_join` joins what was split.
"""
