"""The kernel layer. It knows no physics, and the layers above import from this file alone."""

from pallas_sim.kernels.algorithms.segments import Members, fold, grouped
from pallas_sim.kernels.algorithms.sorting import inverse, sort_into_bins
from pallas_sim.kernels.base.allowance import thread_count
from pallas_sim.kernels.base.compat import (
    described_devices,
    flatten,
    has_mosaic_device,
    has_triton,
    is_key,
    is_tracing,
    key_generator,
    outside_traces,
    varying_alike,
    weakly_typed,
)
from pallas_sim.kernels.base.gc_pause import paused as gc_paused
from pallas_sim.kernels.base.layouts import TILE, Packed, items_at, pack, unpack, with_items
from pallas_sim.kernels.base.memory_limit import bytes_of, require_memory
from pallas_sim.kernels.base.products import absorbing_mul, rounded_mul
from pallas_sim.kernels.base.sharding import independent
from pallas_sim.kernels.blocks.call import pallas_call
from pallas_sim.kernels.cache import store as disk_cache
from pallas_sim.kernels.cache.entries import cache_info, key_of
from pallas_sim.kernels.cache.programs import keeping_programs
from pallas_sim.kernels.cache.snapshot import fingerprint
from pallas_sim.kernels.compiler.rewrites.decompositions import powers_of_two
from pallas_sim.kernels.control_flow import (
    choose,
    loop,
    loop_down,
    loop_used,
    loop_while,
    over,
    over_numbered,
    when,
    with_tangent,
)
from pallas_sim.kernels.indexing import Index, Records, Table, empty, indexed, plain, row, with_row
from pallas_sim.kernels.items.cooperative import CholeskySolve, TreeSolve, together
from pallas_sim.kernels.items.kernel import builtin_kernel, kernel, name_of
from pallas_sim.kernels.lanes import lowest_in_block, ragged_loop, tiled_loop
from pallas_sim.kernels.targets.backends import (
    BACKENDS,
    FallbackWarning,
    backend,
    cooperates,
    has_warps,
    host_processor,
    is_on_cpu,
)
from pallas_sim.kernels.targets.backends import requested as requested_backend
from pallas_sim.kernels.targets.backends import width as block_width
from pallas_sim.kernels.transforms import checks as _checks  # registers the rules of checkify
from pallas_sim.kernels.transforms import derivatives as _derivatives  # registers the rules of jvp and grad
from pallas_sim.kernels.transforms.batching import in_any_member  # and that of vmap
from pallas_sim.kernels.transforms.first_order import first_order_only
from pallas_sim.kernels.transforms.last_trip import report_only_in_last_trip
from pallas_sim.kernels.transforms.transposes import with_transpose
