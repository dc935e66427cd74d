"""Engines' hooks. Only these modules import an engine, and each is imported by its own name."""
