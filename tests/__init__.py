"""What shortens the tests, and must be set before PyTorch is imported."""

import gc
import os

gc.set_threshold(100_000)  # or else up to a quarter of the time goes to scanning long-lived objects
# Inductor would start a pool of workers, and build a trial program for each of the CPU's vector extensions.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
