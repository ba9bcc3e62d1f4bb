"""What jax.export needs to be told."""

import jax

from jax_topk._core.custom_call import TARGETS
from jax_topk._core.triton_call import FFI_TARGET, PLAIN_TARGET

_CUTE_TARGET = "CuteDSLRT_NvJaxCutlassCall_v2"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The list to pass to `jax.export.export` as `disabled_checks`.

    Import jax_topk wherever the saved program is to run, since that registers its kernels. One
    that uses `implementation="cute"` also needs a call of `cutlass.jax.register_ffi()` there.

    >>> select = jax.jit(lambda x: top_k(x, 1)[1])
    >>> saved = jax.export.export(select, disabled_checks=export_checks())(jnp.zeros(3))
    >>> saved.call(jnp.array([1.0, 9.0, 2.0]))
    Array([1], dtype=int32)
    """
    targets = (*TARGETS, PLAIN_TARGET, FFI_TARGET, _CUTE_TARGET)
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in targets]
