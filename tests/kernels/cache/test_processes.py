"""What a later process finds in the cache, and what it must not find."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from pallas_sim.files import replacing
from pallas_sim.kernels.cache import store

ROOT = pathlib.Path(__file__).resolve().parents[3]

HELPERS = """{padding}
LIMIT = {k}
def edited(x): return x * {k}
def same(x): return x * 7
def unrelated(x): return x - {k}
class Spring:
    def force(self, x): return x * {k}
"""

# Each case multiplies by k, by some route of its own, except for those that multiply by 7.
SCRIPT = """{padding}
import dataclasses, enum, functools, json, os, sys, jax, jax.numpy as jnp, numpy as np, pallas_sim as ps
from pallas_sim.kernels.cache import entries
import helpers

SCALE, TABLE, SETTINGS = {k}, np.array([1.0, {k}]), dict(gains=[1, {k}])
np.save("scale.npy", {k})
os.environ["SCALE"] = "{k}"

@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["k"])
@dataclasses.dataclass(frozen=True)
class Scaled:
    x: jax.Array
    k: int

def closure(k): return lambda x: x * k
def default(x, k={k}): return x * k
jitted = jax.jit(lambda x: x * SCALE)
spring, notebook = helpers.Spring(), dict()
exec(compile("def cell(x): return x * {k}", "<cell {padding!r}>", "exec"), notebook)

@jax.custom_jvp
def ruled(x): return x
ruled.defjvp(lambda x, t: (x[0], t[0] * SCALE))

@functools.wraps(helpers.same)
@jax.jit
def decorated(x): return x * SCALE

class Material(enum.Enum):
    STEEL = 0
Material.STEEL.density = {k}
gradient, large = jax.grad(lambda x: 3.5 * x * x), jnp.full(5000, 7.0)

class Table:
    def __init__(self, k): self.k = k
    def _cache_key(self): return "the user's own method, for something else"
class Label:
    "{k}"
    scale: {k}
    def __repr__(self): return "{k}"
    def __hash__(self): return {k}
table, label = Table({k}), Label()
def documented(): "{k}"
np.SCALE, jnp.tan = {k}, functools.wraps(jnp.tan)(lambda x: x * {k})

def imports(x):
    from helpers import LIMIT
    return x * LIMIT

x = jnp.ones({count})
run = lambda f: lambda: ps.kernel(f)(x)
slope = lambda f: lambda: jax.grad(lambda x: ps.kernel(f)(x).sum())(x)
cases = dict(
    helper=run(lambda x: helpers.edited(x)), constant=run(lambda x: x * SCALE), closure=run(closure({k})),
    attribute=run(lambda x: x * helpers.LIMIT), array=run(lambda x: x * TABLE[1]), default=run(default),
    nested=run(lambda x: x * SETTINGS["gains"][1]), method=run(lambda x: spring.force(x)),
    jitted=run(lambda x: jitted(x)), cell=run(notebook["cell"]), rule=slope(ruled), imports=run(imports),
    partial=run(functools.partial(jnp.multiply, {k})), file=run(lambda x: x * np.load("scale.npy")),
    environment=run(lambda x: x * int(os.environ["SCALE"])),
    static=lambda: ps.kernel(lambda s: Scaled(s.x * s.k, 0))(Scaled(x, {k})).x,
    decorated=run(lambda x: decorated(x)), member=run(lambda x: x * Material.STEEL.density),
    described=run(lambda x: x * table.k), label=run(lambda x: x * int(repr(label))),
    doc=run(lambda x: x * int(documented.__doc__)), hashed=run(lambda x: x * label.__hash__()),
    annotation=run(lambda x: x * Label.__annotations__["scale"]),
    added=run(lambda x: x * np.SCALE), patched=run(lambda x: jnp.tan(x)),
    same_gradient=run(gradient), same_table=run(lambda x: large[x.astype(int)]),
    same_test=run(lambda x: x * 7 if "a" in {{"a", "b", "c", "d", "e"}} else x),
    same=run(lambda x: helpers.same(x)), same_slope=slope(lambda x: helpers.same(x) + 0),
    same_tree=lambda: ps.kernel(lambda s: dict(s=Scaled(s.x * s.k, 1)))(Scaled(x, 7))["s"].x,
    same_shared=lambda: ps.kernel(lambda x, t: x * t.max(), (0, None))(x, np.linspace(0, 7, 100)),
)
found = dict()
for name, case in cases.items():
    before = ps.cache_info().misses
    found[name] = float(case()[-1]), ps.cache_info().misses - before, bool(entries.traced)
    entries.traced.clear()
print(json.dumps(found))
"""


def environment(folder):
    return os.environ | {"PALLAS_SIM_CACHE_DIR": str(folder), "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}


def in_new_process(code, folder, cwd=None):
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=environment(folder), cwd=cwd, timeout=300))


@pytest.mark.smoke
def test_every_edit_is_seen_and_all_else_hits(tmp_path):
    for k, count, padding in ((2, 5, ""), (3, 77, "\n\n# moved down")):
        (place := tmp_path / str(k)).mkdir()
        (place / "helpers.py").write_text(HELPERS.format(k=k, padding=padding))
        script = SCRIPT.format(k=k, count=count, padding=padding).replace(repr(padding), str(k))
        found = in_new_process(script, tmp_path / "cache", place)
        assert {name: value for name, (value, *_) in found.items()} == {
            name: 7 if name.startswith("same") else k for name in found
        }
    assert not [name for name, (_, misses, _) in found.items() if misses and name.startswith("same")]
    assert {name for name, (*_, is_traced) in found.items() if not is_traced} == {
        *("helper", "constant", "closure", "attribute", "default", "cell", "partial", "added"),
        *("same", "same_slope", "same_table", "same_shared"),
    }


SWITCHES = """
import json, jax, jax.numpy as jnp, numpy as np, pallas_sim as ps
def third(x): return x / 3 + jnp.zeros(())
found, ones = [], np.ones(3, np.float32)
for x64, backend in {order}:
    with jax.enable_x64(x64), ps.backend(backend):
        program = jax.jit(ps.kernel(third)).lower(ones)
        found.append([str(program.compile()(ones).dtype), "pallas_sim" in program.as_text()])
print(json.dumps([found, ps.cache_info().misses]))
"""


def test_precisions_and_back_ends_switch_back_and_forth(tmp_path):
    order = [(False, "cpu"), (True, "cpu"), (True, "interpret"), (False, "interpret"), (False, "cpu")]
    for warm, turns in enumerate((order, order[::-1])):
        found, misses = in_new_process(SWITCHES.format(order=turns), tmp_path)
        assert found == [["float64" if x64 else "float32", backend == "cpu"] for x64, backend in turns]
        assert bool(misses) != bool(warm)


STEPS = """
import json, jax, jax.numpy as jnp, numpy as np, pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.casadi import examples
robot = rigid.load("cartpole")
robot = robot.replace(body_mass=robot.body_mass * {k}, body_inertia=robot.body_inertia * {k})
start = rigid.make_state(robot, 3 * {k}, 0)
speed = lambda ctrl: rigid.step(start.replace(ctrl=ctrl), robot).qvel[0, 0]
system = particles.make_system(1e-3, [0, 0], [9, 9], particles.Hooke(kn=100.0 * {k}))
grains = particles.make_state(system, r=[[1, 1], [1.9, 1]], rad=0.5, mass=1.0)
arm = ps.from_casadi(examples.arm())
position = arm(np.zeros((5 * {k}, 4)), np.ones((5 * {k}, 4, 3)))[0]
results = {speed}(start.ctrl + 0.5), particles.step(grains, system).v[1, 0], position[-1, 0]
print(json.dumps([[float(jnp.ravel(x)[0]) for x in results], ps.cache_info().misses]))
assert not ps.cache_info().traced, ps.cache_info().traced
"""


@pytest.mark.parametrize("speed", ["speed", pytest.param("jax.grad(speed)", marks=pytest.mark.slow)])
def test_built_in_steps_compile_nothing_for_new_values_and_counts(tmp_path, speed):
    (light, _), (heavy, misses) = (in_new_process(STEPS.format(k=k, speed=speed), tmp_path) for k in (1, 2))
    assert misses == 0
    assert heavy == pytest.approx([light[0] / 2, light[1] * 2, light[2]], rel=1e-2)


WRITER = """
import json, os, sys
from pallas_sim.kernels.cache import store
keys, whole = [f"{k:064x}" for k in range(40)], 0
for turn in range(400):
    key = keys[(turn * 7 + os.getpid()) % 40]
    assert store.write(key, key.encode() * 1000) is None
    try:
        whole += store.read(keys[turn % 40]) == keys[turn % 40].encode() * 1000
    except store.Absent as absent:
        assert not str(absent), absent
assert whole
os.replace = lambda *_: os._exit(0)  # as if killed in the middle of a write
store.write("f" * 64, b"never whole")
"""


def test_processes_share_a_small_folder_and_may_be_killed(tmp_path):
    settings = environment(tmp_path) | {"PALLAS_SIM_CACHE_MB": "1"}
    children = [subprocess.Popen([sys.executable, "-c", WRITER], env=settings) for _ in range(2)]
    assert [child.wait(120) for child in children] == [0, 0]
    assert not (tmp_path / f"{'f' * 64}.entry").exists()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.3e6


def test_importing_the_library_changes_no_setting_of_jax(tmp_path):
    code = "import json, jax; before = jax.config.values; import pallas_sim.rigid, pallas_sim.particles; "
    code += "print(json.dumps([name for name, x in before.items() if jax.config.values[name] != x]))"
    assert in_new_process(code, tmp_path / "unused") == []
    assert not (tmp_path / "unused").exists()


def test_an_entry_that_another_process_is_writing_is_not_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_SIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PALLAS_SIM_CACHE_MB", "0.015")
    with replacing(tmp_path / f"{0:064x}.entry") as file:
        file.write(bytes(10_000))
        file.flush()
        assert len(store.files()) == 1
        assert store.write(f"{1:064x}", bytes(10_000)) is None
    assert len(list(tmp_path.glob("*.entry"))) == 2
