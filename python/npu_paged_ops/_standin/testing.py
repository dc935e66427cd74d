"""What tests import from `torch_npu.testing`, with that package's tolerances."""

import os
import random
import unittest
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def supported_devices(supported_devices: Sequence[str]) -> Callable[..., Any]:
    """The stand-in counts as an Ascend 910B."""
    reason = f"needs {supported_devices}, and the stand-in for torch_npu is an Ascend910B"
    return unittest.skipUnless("Ascend910B" in supported_devices, reason)


# The stand-in counts as the newest CANN too.
HELPERS = {"get_npu_device": lambda: "npu:0", "SkipIfNotGteCANNVersion": lambda *version, **module: lambda test: test}


def _as_tensor(x: Any, other: Any) -> Tensor:
    """On the host. Python's numbers and lists have no dtype of their own, so they take the other side's."""
    if isinstance(x, Tensor):
        return x.detach() if x.is_cpu else x.detach().cpu()
    if isinstance(x, (np.ndarray, np.generic)) or not isinstance(other, Tensor):
        return torch.from_numpy(np.array(x))
    return torch.tensor(x, dtype=other.dtype, device="cpu")


def _is_list(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, (str, bytes))


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device = "npu:0"

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def assertRtolEqual(
        self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3, auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:  # fmt: skip
        """The tolerance is `prec16` for 16-bit floats and otherwise `prec`.

        Every bfloat16 element must be close. Other dtypes fail when the share of elements beyond the tolerance exceeds
        that same tolerance, both for the absolute error and for the relative one.
        """
        if _is_list(x) and _is_list(y):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        x, y = _as_tensor(x, y), _as_tensor(y, x)
        x = x.to(y.dtype) if auto_trans_dtype else x
        super().assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message)
        if torch.equal(x, y):
            return

        tolerance = prec16 if x.dtype in (torch.float16, torch.bfloat16) else prec
        error = self._error(x, y, message)
        if x.dtype == torch.bool:
            close = False
        elif x.dtype == torch.bfloat16:
            close = torch.allclose(x, y, rtol=tolerance, atol=tolerance)
        else:
            relative = error / torch.maximum(x.double().abs(), y.double().abs())
            beyond = (int(((error > 0) & ~(kind <= tolerance)).sum()) for kind in (error, relative))
            close = min(beyond) <= tolerance * x.numel()
        if not close:
            self.fail(self._formatMessage(message, f"results differ by up to {error.max():.3g}, beyond {tolerance}"))

    def assertEqual(
        self, x: Any, y: Any, prec: Any = None, message: str = "", allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:  # fmt: skip
        """Numbers and tensors, in containers too, may differ by `prec`."""
        if isinstance(prec, str):
            prec, message = None, prec
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            x, y = list(x.values()), [y[key] for key in x]
        numeric = [isinstance(z, (Tensor, np.ndarray, np.generic, Real)) for z in (x, y)]
        if all(numeric):
            self._assert_near(x, y, self.precision if prec is None else prec, message, allow_inf, exact_dtype)
        elif (_is_list(x) or _is_list(y)) and all(_is_list(z) or getattr(z, "ndim", 0) > 0 for z in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertEqual(*pair, prec, message, allow_inf, exact_dtype)
        else:
            super().assertEqual(x, y, message)

    def _assert_near(self, x: Any, y: Any, prec: float, message: str, allow_inf: bool, exact_dtype: Any) -> None:
        if isinstance(x, Real) or isinstance(y, Real):
            x, y = (z if isinstance(z, Real) else z.item() for z in (x, y))
            if x != y or (abs(x) == np.inf and not allow_inf):
                self.assertLessEqual(abs(x - y), prec, message)
            return
        x, y = _as_tensor(x, None), _as_tensor(y, None)
        super().assertEqual(x.shape, y.shape, message)
        if self.exact_dtype if exact_dtype is None else exact_dtype:
            super().assertEqual(x.dtype, y.dtype, message)
        if not allow_inf and (x.isinf().any() or y.isinf().any()):
            self.fail(self._formatMessage(message, "results hold infinities, and allow_inf is False"))
        if x.numel() > 0:
            self.assertLessEqual(self._error(x, y, message).max().item(), prec, message)

    def _error(self, x: Tensor, y: Tensor, message: str | None) -> Tensor:
        if not torch.equal(x.isnan(), y.isnan()):
            self.fail(self._formatMessage(message, "results hold NaN in different places"))
        return (x.double() - y.double()).abs().masked_fill((x == y) | x.isnan(), 0)
