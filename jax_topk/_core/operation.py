"""An operation: a primitive from a pytree of arrays and some options to a pytree of arrays.

Its kernel is chosen while it is lowered, since only then is the platform known.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad, mlir

from jax_topk._core.choice import Kernel, choose_kernel
from jax_topk._core.primitive import Rule, define_primitive, split_count


class Target(NamedTuple):
    platform: str | None  # "cpu", "cuda", or None for another.
    is_split: bool  # Whether XLA may yet spread the operands over devices.


class Rules(NamedTuple):
    """What an operation means. `rowwise` and `stacked` make these for the two usual layouts.

    `bind(operands, options)` applies the primitive to operands just as they are.
    """

    reference: Rule  # (operands, options, target) -> results, in plain XLA.
    result_types: Rule  # (the operands' types, options) -> the results' types.
    call: Rule  # (bind, operands, options) -> results, after placing the operands.
    batch: Rule  # (bind, operands, each array's mapped axis, options) -> results, their axis.
    jvp: Rule | None = None  # (bind, operands, tangents, options) -> results, tangents. None is 0.


class Operation:
    """Call it with operands and with options, which can be hashed and have an `implementation`.

    The default is the first of `kernels` that can run, and otherwise the reference.
    """

    def __init__(self, name: str, rules: Rules, *kernels: Kernel) -> None:
        self._rules, self._kernels = rules, kernels
        self._primitive = define_primitive(
            name,
            self._result_types,
            functools.partial(self._lower, None),
            batch=self._batch,
            jvp=self._jvp if rules.jvp else None,
        )
        for platform in ("cpu", "cuda"):
            lowering = functools.partial(self._lower, platform)
            mlir.register_lowering(self._primitive, lowering, platform=platform)

    def __call__(self, operands: Any, options: Any) -> Any:
        return self._rules.call(self._bind, operands, options)

    def _bind(self, operands: Any, options: Any) -> Any:
        arrays, tree = jax.tree.flatten(operands)
        types = self._rules.result_types(jax.tree.map(jax.typeof, operands), options)
        results = self._primitive.bind(*arrays, tree=tree, options=options)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def _result_types(self, *avals: Any, tree: Any, options: Any) -> list[Any]:
        return jax.tree.leaves(self._rules.result_types(tree.unflatten(avals), options))

    def _batch(self, arrays: Sequence[Any], axes: Sequence[Any], *, tree: Any, options: Any) -> Any:
        results, axis = self._rules.batch(self._bind, tree.unflatten(arrays), axes, options)
        results = jax.tree.leaves(results)
        return results, [axis] * len(results)

    def _jvp(self, arrays: Sequence[Any], moved: Sequence[Any], *, tree: Any, options: Any) -> Any:
        assert self._rules.jvp
        tangents = tree.unflatten([None if isinstance(x, ad.Zero) else x for x in moved])
        results, tangents = self._rules.jvp(self._bind, tree.unflatten(arrays), tangents, options)
        structure: Any = jax.tree.structure(results)
        results = jax.tree.leaves(results)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, structure.flatten_up_to(tangents), strict=True)
        ]

    def _lower(self, platform: str | None, ctx: Any, *values: Any, tree: Any, options: Any) -> Any:
        for_export = ctx.module_context.lowering_parameters.for_export
        kernels = [kernel for kernel in self._kernels if kernel.is_exported or not for_export]

        def run(*arrays: jax.Array) -> list[jax.Array]:
            operands, target = tree.unflatten(arrays), Target(platform, split_count(ctx) > 1)
            if kernel := choose_kernel(kernels, operands, options, platform):
                return jax.tree.leaves(kernel.run(operands, options))
            return jax.tree.leaves(self._rules.reference(operands, options, target))

        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)
