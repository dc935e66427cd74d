"""A small serving engine on npu_paged_ops. Read model.py, scheduler.py, engine.py, then generate.py."""
