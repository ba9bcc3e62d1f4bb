"""Gives a function a backward pass of its own, as `jax.custom_vjp` does, and keeps forward mode.

The tangent is a primitive whose transpose is that backward pass. Where the tangent itself is
needed, it comes from differentiating the forward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

from jax_topk._core.placement import spec_of
from jax_topk._core.primitive import Rule, define_primitive, jvp_in


def _push(*operands: Any, saved: int, push: Callable[..., Any], **_: Any) -> list[Any]:
    return [push(operands[:saved], operands[saved:])]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, saved: int, pull: Callable[..., Any], **_: Any
) -> list[Any]:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(operands)
    pulled = zip(operands[saved:], pull(operands[:saved], cotangents[0]), strict=True)
    return [None] * saved + [y if ad.is_undefined_primal(x) else None for x, y in pulled]


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, saved: int, push: Any, pull: Any, aval: Any
) -> Any:
    mapped, axis = next(pair for pair in zip(operands, axes, strict=True) if pair[1] is not None)
    constant_axes, tangent_axes = tuple(axes[:saved]), tuple(axes[saved:])

    def pull_all(constants: Any, cotangent: jax.Array) -> list[jax.Array]:
        pulled = zip(
            jax.vmap(pull, (constant_axes, 0))(constants, cotangent), tangent_axes, strict=True
        )
        return [y.sum(0) if axis is None else jnp.moveaxis(y, 0, axis) for y, axis in pulled]

    spec = PartitionSpec(spec_of(mapped)[axis], *aval.sharding.spec)
    aval = aval.update(
        shape=(mapped.shape[axis], *aval.shape),
        sharding=jax.typeof(mapped).sharding.update(spec=spec),
    )
    push_all = jax.vmap(push, (constant_axes, tangent_axes))
    return _tangent_p.bind(*operands, saved=saved, push=push_all, pull=pull_all, aval=aval), [0]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_push, **params), tuple(primals), tangents)


# The first `saved` operands are constant. `push(constants, tangents)` gives the result, which is of
# type `aval`, and `pull(constants, cotangent)` the tangents' cotangents.
_tangent_p = define_primitive(
    "jax_topk_tangent",
    lambda *_, aval, **__: [aval],
    mlir.lower_fun(_push, multiple_results=True),
    run=_push,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)


def tangent(
    result: jax.Array, constants: Sequence[Any], tangents: Sequence[Any], *, push: Any, pull: Any
) -> jax.Array:
    """That of `result`: `push(constants, tangents)`, whose transpose is `pull(constants, dy)`."""
    params = {"saved": len(constants), "push": push, "pull": pull, "aval": jax.typeof(result)}
    return _tangent_p.bind(*constants, *tangents, **params)[0]


def tangent_of(
    result: jax.Array, operands: Any, kept: Any, tangents: Any, again: Rule, backward: Rule
) -> jax.Array:
    """For a `custom_jvp` with symbolic zeros.

    `again(operands, kept)` gives the result in a form that JAX can differentiate, and
    `backward(operands, kept, dy, wanted)` the gradients, as `with_pullback` describes.
    """
    constants, constants_tree = jax.tree.flatten((operands, kept))
    tree: Any = jax.tree.structure(operands)
    leaves = jax.tree.leaves(tangents)
    moving = [
        place
        for place, leaf in enumerate(leaves)
        if not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
    ]

    def flat(*arrays: jax.Array) -> jax.Array:
        return again(*jax.tree.unflatten(constants_tree, arrays))

    def push(constants: Sequence[Any], moved: Sequence[Any]) -> jax.Array:
        return jvp_in(flat, constants, dict(zip(moving, moved, strict=True)))[1]

    def pull(constants: Sequence[Any], dy: jax.Array) -> list[jax.Array]:
        operands, kept = jax.tree.unflatten(constants_tree, constants)
        wanted = tree.unflatten([i in moving for i in range(tree.num_leaves)])
        gradients = tree.flatten_up_to(backward(operands, kept, dy, wanted))
        return [gradients[i] for i in moving]

    return tangent(result, constants, [leaves[i] for i in moving], push=push, pull=pull)


def with_pullback(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function(operands, options)`, from a pytree of arrays to one array.

    `forward(operands, options, keeps)` gives that array and, if `keeps`, the rest that is needed.
    `backward(operands, options, kept, dy, wanted)` gives a tree like `operands`, with a gradient
    wherever the tree `wanted` has True, and elsewhere anything or None.
    """

    def plain(operands: Any, options: Any) -> jax.Array:
        return forward(operands, options, False)[0]

    def with_tangent(options: Any, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        result, kept = forward(primals[0], options, True)
        return result, tangent_of(
            result,
            primals[0],
            kept,
            tangents[0],
            lambda operands, _: plain(operands, options),
            lambda operands, *others: backward(operands, options, *others),
        )

    function = jax.custom_jvp(plain, nondiff_argnums=(1,))
    function.defjvp(with_tangent, symbolic_zeros=True)
    return function
