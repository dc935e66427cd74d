"""Release 0.1.0, commit 72fb97f, as `record.py` found it. Its data binds later code, so it is never edited."""
