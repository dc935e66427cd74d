"""vLLM's attention on this library: `vllm serve MODEL --attention-backend CUSTOM`.

Every process of every vLLM beside this package imports this file, so it loads the backend only when that is asked for.
"""

import typing

__all__ = ["Backend", "register"]


def register() -> None:
    """Takes vLLM's `CUSTOM` slot, if it is free. vLLM calls this itself, through the package's entry point."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ModuleNotFoundError as error:
        if error.name == "vllm":
            raise
        return  # a release that has no such slot must still start
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> typing.Any:
    """vLLM wants one class for MLA and another for the rest, but has one slot. So `Backend` follows the model."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from npu_paged_ops.integrations.vllm import _releases

    _releases.check()
    from npu_paged_ops.integrations.vllm import _backends

    return _backends.for_current_model()


if typing.TYPE_CHECKING:
    Backend: typing.Any

del typing  # it would look public
