"""Every private JAX import, and everything that differs between the supported JAX versions."""

import collections
import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import checkify, config, core, dispatch, effects, source_info_util, tree_util
from jax._src import compilation_cache as jax_cache
from jax._src.interpreters import batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.state import indexing
from jax.extend.core import ClosedJaxpr, Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

# An open Jaxpr or a ClosedJaxpr: one class from JAX 0.11 on, two before.
Jaxpr = Any
JAXPRS = (core.Jaxpr, ClosedJaxpr)
Equation = Any
Settings = dict[Any, Any]

ShapedArray = core.ShapedArray
flatten: Callable[..., tuple[list[Any], Any]] = jax.tree.flatten  # JAX's own annotation defeats mypy
Slice = indexing.Slice
Jitted: Any = type(jax.jit(abs))
run_compiled = dispatch.apply_primitive
outside_traces = core.eval_context
trace_settings = config.trace_context  # every setting that can change what a function traces to

_LARGEST_TABLE = 4096  # elements: a captured constant up to this size is visible to the kernel compiler
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The bare jaxpr and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Jaxpr, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
    bare, own = opened(jaxpr)
    return list(core.eval_jaxpr(bare, own if consts is None else consts, *args))


def without_dead_code(jaxpr: Jaxpr, used_outputs: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """A closed jaxpr for the chosen outputs alone, and which of the inputs it still takes."""
    bare, consts = opened(jaxpr)
    pruned, used_consts, used_inputs = pe.dce_jaxpr_consts(bare, list(used_outputs))
    return ClosedJaxpr(pruned, [c for c, used in zip(consts, used_consts) if used]), list(used_inputs)


def with_results(jaxpr: Jaxpr, variables: Sequence[Any]) -> Jaxpr:
    """A closed jaxpr whose results are some of the variables of another."""
    bare, consts = opened(jaxpr)
    return ClosedJaxpr(
        bare.replace(outvars=list(variables), debug_info=bare.debug_info.with_unknown_names()), consts
    )


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    return list(core.jaxprs_in_params(equation.params))


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """At any depth."""
    for equation in opened(jaxpr)[0].eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def has_primitive(jaxpr: Jaxpr, *names: str) -> bool:
    """At any depth. A jitted function is looked into once, however often it is called."""
    waiting, seen = [opened(jaxpr)[0]], set[int]()
    while waiting:
        for equation in waiting.pop().eqns:
            if equation.primitive.name in names:
                return True
            inner = [x for x in inner_jaxprs(equation) if id(x) not in seen]
            seen.update(map(id, inner))
            waiting += inner
    return False


def uses(jaxpr: Jaxpr) -> collections.Counter[int]:
    """How often each variable, by its `id`, is an operand or a result."""
    bare = opened(jaxpr)[0]
    return collections.Counter(map(id, (*bare.outvars, *(var for x in bare.eqns for var in x.invars))))


def rebind(primitive: Any, params: dict[str, Any], args: Sequence[Any]) -> list[Any]:
    """Applies an equation's primitive to new arguments."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def register_batching(primitive: Any, rule: Any) -> None:
    """`rule(size, args, dims, **params)` returns the results and their batch axes."""

    def with_size(axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        results, axes = rule(axis.size, _spread_as(axis, args, dims), dims, **params)
        return _spread_as(axis, results, axes), axes

    batching.fancy_primitive_batchers[primitive] = with_size


def _spread_as(axis: Any, arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """On an explicit mesh, `vmap` combines only batches that are spread over the devices as its own axis."""
    if not (names := axis.explicit_mesh_axis) or not jax.sharding.get_abstract_mesh().explicit_axes:
        return list(arrays)

    def spread(x: Any, dim: int | None) -> Any:
        spec = list(jax.typeof(x).sharding.spec)
        if dim is None or spec[dim]:
            return x
        return jax.reshard(x, jax.P(*spec[:dim], names, *spec[dim + 1 :]))

    return list(map(spread, arrays, dims))


def register_dce(primitive: Any, rule: Callable[[list[bool], Equation], Any]) -> None:
    """From JAX 0.12 on, a rule also gets the live inputs, between the used outputs and the equation."""
    pe.dce_rules[primitive] = lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def rewrite_scans_before_dce(rewrite: Callable[[list[bool], Equation], Equation]) -> None:
    """`rewrite(used_outputs, scan)` returns a scan with the same inputs and results."""
    rule: Any = pe.dce_rules[jax.lax.scan_p]
    pe.dce_rules[jax.lax.scan_p] = lambda used, *rest: rule(used, *rest[:-1], rewrite(used, rest[-1]))


def with_last_trip_apart(scan: Equation) -> Equation:
    """A scan of one trip, whose body is a scan of all trips but the last, and then that one. It has no xs."""
    closed = scan.params["jaxpr"]
    body, consts = opened(closed)
    first_carry = len(body.invars) - len(body.outvars)
    invars = [*body.invars[:first_carry], *(core.Var(x.aval) for x in body.invars[first_carry:])]
    params = scan.params | {"length": scan.params["length"] - 1}
    earlier = scan.replace(invars=invars, outvars=list(body.invars[first_carry:]), params=params)
    whole = ClosedJaxpr(body.replace(invars=invars, eqns=[earlier, *body.eqns]), consts)
    return scan.replace(params=scan.params | {"length": 1, "unroll": 1, "jaxpr": whole})


class Checker:
    """What `checkify` looks for, and what it has found up to one primitive."""

    def __init__(self, context: Sequence[Any], error: Any, enabled: frozenset[Any]) -> None:
        self._context, self.error, self.enabled = context, error, enabled

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        arguments: Any = *self._context, jaxpr, self.enabled, self.error, *args
        self.error, results = checkify.checkify_jaxpr(*arguments)
        return list(results)

    def look_for_nan(self, primitive: Any, results: Sequence[Any]) -> None:
        arguments: Any = primitive, *self._context, self.error, self.enabled, results
        self.error = checkify.check_nans(*arguments)


def register_checks(primitive: Any, rule: Callable[..., Sequence[Any]]) -> None:
    """`rule(checker, *args, **params)` gives the results under `checkify`'s automatic checks."""

    def checked(*given: Any, **params: Any) -> Any:
        start = 0 if isinstance(given[0], checkify.Error) else 1  # from JAX 0.11 on, a context comes first
        checker, args = Checker(given[:start], *given[start : start + 2]), given[start + 2 :]
        if checker.enabled <= checkify.user_checks:
            return checker.error, primitive.bind(*args, **params)
        results = rule(checker, *args, **params)
        return checker.error, results

    checkify.error_checks[primitive] = checked


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def source_line(source_info: Any) -> str:
    return source_info_util.summarize(source_info) or "an unknown line"


def at_source(source_info: Any) -> contextlib.AbstractContextManager[None]:
    """Credits what is traced inside to an earlier equation's line."""
    return source_info_util.user_context(source_info.traceback)


def is_library_code(jaxpr: Jaxpr) -> bool:
    """Whether JAX itself defines the traced function, whose cached source lines may be another caller's."""
    return _JAX_FOLDER in (opened(jaxpr)[0].debug_info.func_src_info or "")


def first_effect(jaxpr: Jaxpr) -> tuple[str, str] | None:
    """The first primitive with a side effect, such as printing, and its source line."""
    for equation in opened(jaxpr)[0].eqns if opened(jaxpr)[0].effects else ():
        if equation.effects:
            inner = filter(None, map(first_effect, core.jaxprs_in_params(equation.params)))
            return next(
                inner, (f"the primitive '{equation.primitive.name}'", source_line(equation.source_info))
            )
    return None


def is_tracing() -> bool:
    return not core.trace_state_clean()


def lift_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Makes the traced and the large values that a jaxpr captured its first arguments, and returns them.

    It keeps copies of the other NumPy arrays, whose owner may write to them before the jaxpr is compiled.
    """
    bare, consts = opened(jaxpr)
    lifted = [
        isinstance(x, core.Tracer) or np.size(x) > _LARGEST_TABLE or is_key(jax.typeof(x).dtype)
        for x in consts
    ]
    captured = [x for x, lift in zip(consts, lifted) if lift]
    own = [x.copy() if isinstance(x, np.ndarray) and not lift else x for x, lift in zip(consts, lifted)]

    def explicit(values: list[Any], *args: Any) -> list[Any]:
        return evaluate(bare, *args, consts=[values.pop(0) if lift else x for x, lift in zip(own, lifted)])

    if not captured:
        return ClosedJaxpr(bare, own), []
    types = [_plain(jax.typeof(x)) for x in captured]
    return jax.make_jaxpr(explicit)(types, *jaxpr.in_avals), captured


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def weakly_typed(x: Any) -> Any:
    """The same array, with the type that one made from a Python number has."""
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def key_generator(dtype: Any) -> Any:
    """Has `key_shape`, and `seed`, `split`, `fold_in` and `random_bits` for the data of one key."""
    return dtype._impl


def sampler(name: str, params: dict[str, Any]) -> Callable[..., Any]:
    """JAX's own definition, in simpler primitives, of random_gamma or random_poisson."""
    from jax._src.random import core as random

    stem = f"{name.removeprefix('random')}_impl"
    definition = getattr(random, f"{stem}_local", None) or getattr(random, stem)
    return functools.partial(definition, **{k: v for k, v in params.items() if k != "out_sharding"})


def expand(*args: Any, _prim: Any) -> list[Any]:
    """A high-level primitive, such as the newer `searchsorted`, in ordinary ones."""
    return jax.tree.leaves(_prim.expand(*_prim.in_tree.unflatten(args)))


def erf_inv(x: jax.Array) -> jax.Array:
    """The polynomials that XLA uses too, so that normal samples stay within a rounding error of XLA's."""
    from jax._src.pallas import utils

    return utils.erf_inv_lowering_helper(x)


def lower_by_platform(
    primitive: Any,
    implementation: Callable[..., Sequence[Any]],
    spread: Callable[..., Sequence[Any]] | None = None,
    needs_x64: Callable[..., bool] = lambda **_: False,
) -> None:
    """Lowers `primitive` by tracing `implementation(platform, *args, **params)`, and runs it compiled.

    Where XLA will partition the program over devices, it traces `spread(*args, **params)` instead.
    `needs_x64(**params)` says whether it may hold 64-bit values, though the program around it does not.
    """

    def rule(platform: str, ctx: Any, *args: Any, **params: Any) -> Any:
        f = spread if spread and _is_partitioned(ctx) else functools.partial(implementation, platform)
        with without_mesh(), jax.enable_x64(config.enable_x64.value or needs_x64(**params)):
            ins, outs = ([_plain(aval) for aval in avals] for avals in (ctx.avals_in, ctx.avals_out))
            return mlir.lower_fun(f, multiple_results=True)(
                ctx.replace(avals_in=ins, avals_out=outs), *args, **params
            )

    primitive.def_impl(functools.partial(run_compiled, primitive))
    primitive.is_high = lambda *_, **__: False  # high-level primitives in its jaxpr are expanded by `expand`
    if spread:
        dispatch.prim_requires_devices_during_lowering.add(primitive)
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        with contextlib.suppress(NotImplementedError):  # a platform that this installation does not know
            mlir.register_lowering(
                primitive, functools.partial(rule, platform or "unknown"), platform=platform
            )


def _is_partitioned(ctx: Any) -> bool:
    context = ctx.module_context.axis_context
    mesh = getattr(context, "abstract_mesh", None)
    return mesh is not None and len(context.device_assignment or ()) > 1 and bool(mesh.auto_axes)


def _plain(aval: Any) -> Any:
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type)


@contextlib.contextmanager
def under_mesh(mesh: Any) -> Iterator[None]:
    """`jax.sharding.use_abstract_mesh`, for a mesh of any size."""
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.sharding.use_abstract_mesh(mesh),
    ):
        yield


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """For what runs on one device. Which kind of device that is stays known."""
    mesh = jax.sharding.get_abstract_mesh()
    alone = jax.sharding.AbstractMesh((), (), abstract_device=mesh.abstract_device)
    with contextlib.nullcontext() if mesh.empty else under_mesh(alone), config._check_vma(False):
        yield


def varying_alike(args: Sequence[Any]) -> list[Any]:
    """Inside a `shard_map`: each argument as if it differed between all the devices that any of them does."""
    # Under a mesh with explicit axes, vmap cannot batch a loop's carry that was made without the mesh.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        args = [jax.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.empty else x for x in args]
    axes = [jax.typeof(x).manual_axis_type.varying for x in args]
    missing = [tuple(sorted(frozenset().union(*axes) - own)) for own in axes]
    return [jax.lax.pcast(x, names, to="varying") if names else x for x, names in zip(args, missing)]


def varying_as(args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The types of results on the mesh of arguments from `varying_alike`, and varying as those do."""
    meshes = [x.sharding.mesh for x in args if x.sharding.mesh.explicit_axes or x.manual_axis_type.varying]
    if not meshes:
        return list(results)
    sharding = jax.NamedSharding(meshes[0], jax.P())
    return [x.update(sharding=sharding, manual_axis_type=args[0].manual_axis_type) for x in results]


def described_settings() -> str:
    values = [x.axis_sizes if isinstance(x, core.AxisEnv) else x for x in trace_settings()]
    # A part of JAX that is imported late appends a flag of its own. While that is off, it changes no key.
    while values[-1] is False:
        values.pop()
    return repr(values)


def settings_now() -> Settings:
    return {x: x.value for x in config.config._value_holders.values() if isinstance(x, config.State)}


@contextlib.contextmanager
def with_settings(settings: Settings) -> Iterator[None]:
    """Applies a result of `settings_now` in this thread."""
    with contextlib.ExitStack() as stack:
        for setting, value in settings.items():
            if setting.value != value:
                stack.callback(setting.set_local, setting.swap_local(value))
        yield


def has_x64(settings: Settings) -> bool:
    return bool(settings[config.enable_x64])


def described_devices() -> str:
    client = jax.local_devices()[0].client
    return repr((client.platform_version, [device.device_kind for device in jax.local_devices()]))


def is_plain(aval: Any) -> bool:
    """Whether shape, dtype and weakness are all there is to an array type."""
    return bool(aval == _plain(aval))


def unjitted(f: Any) -> Any:
    """The function inside a jitted one, whose `__wrapped__` may have been replaced; else `f`."""
    return f._fun if isinstance(f, Jitted) else f


def tree_of(node_data: Any, children: Sequence[Any]) -> Any:
    return tree_util.PyTreeDef.from_node_data_and_children(tree_util.default_registry, node_data, children)


def lower_module(f: Callable[..., Any], args: Sequence[Any], platform: str) -> tuple[bytes | None, list[Any]]:
    """`f` as MLIR bytecode, and each result's shape and dtype. None if it leans on this process's state."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in map(jax.typeof, args)]
    traced = jax.jit(f, keep_unused=True).trace(*types)
    module: Any = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    targets = re.findall(r"stablehlo\.custom_call (\S+)\(", module.operation.get_asm(large_elements_limit=8))
    main: Any = ir.SymbolTable(module.operation)["main"]
    if not all(re.search("triton|mosaic_gpu|AllocateBuffer", target) for target in targets) or len(
        main.type.inputs
    ) != len(args):
        return None, []
    return mlir.module_to_bytecode(module), [(x.shape, x.dtype.name) for x in traced.jaxpr.out_avals]


def call_module(module: bytes, results: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Calls a result of `lower_module`."""
    avals = tuple(ShapedArray(tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    return list(_module_p.bind(*args, module=module, avals=avals))


def _merged_call(ctx: Any, *args: Any, module: bytes, avals: Any) -> Any:
    if b"mosaic_gpu_v2" in module:  # only this import tells XLA where Mosaic's libraries are
        importlib.import_module("jax.experimental.mosaic.gpu")
    outer = ctx.module_context
    inner = ir.Module.parse(module, outer.module.context)
    main: Any = ir.SymbolTable(inner.operation)["main"]
    results = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "kernel", inner, dst_symtab=outer.symbol_table)
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(args)).results


_module_p = Primitive("pallas_sim_module")
_module_p.multiple_results = True
_module_p.def_abstract_eval(lambda *_, module, avals: avals)
mlir.register_lowering(_module_p, _merged_call)


def kernel_jaxpr(
    body: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Any], grid: Any
) -> Jaxpr:
    """The jaxpr of a Pallas kernel that takes one ref for each of the shapes given."""
    from jax.experimental import pallas as pl

    with without_mesh():
        jaxpr = jax.make_jaxpr(pl.pallas_call(body, list(outputs), grid=grid, interpret=True))(*inputs)
    while True:
        equation = opened(jaxpr)[0].eqns[-1]
        jaxpr = equation.params["jaxpr"]
        if equation.primitive.name == "pallas_call":
            return jaxpr


class _Keep(effects.Effect):
    """Stops JAX from treating a store as dead code."""


KEEP = _Keep()
effects.control_flow_allowed_effects.add_type(_Keep)


class Access(NamedTuple):
    """A Pallas load, store or atomic update, taken apart."""

    ref: Any
    indexers: Sequence[Any]  # applied in turn
    value: Any = None  # what a store writes, or what a masked load gives for inactive elements
    mask: Any = None


ACCESSES = ("get", "swap", "addupdate", "masked_load", "masked_swap", "atomic_rmw")


def access(name: str, params: dict[str, Any], args: Sequence[Any]) -> Access:
    if name == "get":
        return Access(args[0], params["tree"].unflatten(args[1:]))
    if name in ("swap", "addupdate"):
        return Access(args[0], params["tree"].unflatten(args[2:]), args[1])
    ref, indexers, third, fourth = params["args_tree"].unflatten(args)
    value, mask = (fourth, third) if name == "masked_load" else (third, fourth)
    return Access(ref, indexers, value, mask)


def indices(transform: Any) -> Sequence[Any] | None:
    """One `Slice` or integer array for each axis; None for a reshape or another view that is no indexing."""
    return transform.indices if isinstance(transform, indexing.NDIndexer) else None


def triton() -> Any:
    """Pallas's Triton module, imported late because it is slow to load."""
    from jax.experimental.pallas import triton

    return triton


def triton_instruction() -> Callable[..., jax.Array]:
    """A new primitive: PTX that is never dropped or reordered, on `&ref[index]` and more lane vectors."""
    from jax._src.lib.triton import dialect
    from jax._src.pallas import core as pallas_core
    from jax._src.pallas.triton import lowering

    def lower(ctx: Any, ref: Any, *operands: Any, text: str, constraints: str, dtype: Any) -> Any:
        shape = ctx.avals_in[1].shape
        addresses = lowering._add(lowering._bcast_to(ref, shape), operands[0])
        result = ir.RankedTensorType.get(shape, lowering._dtype_to_ir_type(dtype))
        options: Any = {"constraints": constraints, "pure": False, "packed_element": 1}
        return dialect.elementwise_inline_asm([result], text, **options, args=[addresses, *operands[1:]])

    primitive = Primitive("instruction")
    primitive.def_effectful_abstract_eval(
        lambda ref, index, *_, dtype, **__: (ShapedArray(index.shape, dtype), {KEEP})
    )
    pallas_core.kernel_local_effects.add_type(_Keep)
    lowering.register_lowering(primitive)(lower)
    return primitive.bind


def has_triton() -> bool:
    """JAX has deprecated it."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def has_mosaic_device() -> bool:
    """NVIDIA's compute capabilities are numbers, and AMD's are names."""
    return re.fullmatch(r"[\d.]+", getattr(jax.local_devices()[0], "compute_capability", "")) is not None


def mosaic_kernel(
    name: str, text: str, blocks: int, threads: int, read: Any, updated: Any, new: Any
) -> list[jax.Array]:
    """Runs the last function of an MLIR module in each thread, on pointers. Gives the new arrays first."""
    from jax.experimental.mosaic import gpu

    def body(context: Any, *refs: Any) -> None:
        *declarations, function = (parsed := ir.Module.parse(text)).body.operations
        block, here = function.regions[0].blocks[0], ir.InsertionPoint.current
        for operation in list(here.block.operations):  # JAX 0.10 adds a fence that no GPU before sm_90 has
            if operation.operation.name == "nvvm.fence.mbarrier.init":
                operation.erase()
        for argument, ref in zip(block.arguments, refs):
            argument.replace_all_uses_with(gpu.utils.memref_ptr(ref))
        for operation in declarations:
            context.module.body.append(operation)
        for operation in list(block.operations)[:-1]:
            here.block.append(operation)
        del parsed

    with mlir.make_ir_context() as context, ir.Location.unknown():
        gpu.dialect.register_dialect(context)
        read_types, updated_types = (
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs] for xs in (read, updated)
        )
        sizes = (blocks, 1, 1), (threads, 1, 1)
        run = gpu.as_gpu_kernel(
            body,
            *sizes,
            read_types,
            tuple(new),
            (),
            module_name=name,
            kernel_name=name,
            inout_shape=updated_types,
        )
    return list(run(*read, *updated))


@contextlib.contextmanager
def compilation_cache(cache: Any) -> Iterator[None]:
    """Has JAX keep every executable in `cache`, however quickly it compiles."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = jax_cache._cache, getattr(jax.config, name)
    jax_cache._cache = cache
    jax.config.update(name, 0.0)
    try:
        yield
    finally:
        jax_cache._cache = before[0]
        jax.config.update(name, before[1])
