import collections
import dataclasses
import enum
import json
import os
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.saving import members, names
from tests.saving.same import assert_same

pytestmark = pytest.mark.smoke
Pair = collections.namedtuple("Pair", "a b")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mine:
    x: jax.Array
    f: object = dataclasses.field(metadata={"static": True})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


def rewrite(path, change):
    with zipfile.ZipFile(path) as old:
        contents = {name: old.read(name) for name in old.namelist()}
    head = json.loads(contents["pallas_sim.json"])
    change(head)
    with zipfile.ZipFile(path, "w") as new:
        for name, data in (contents | {"pallas_sim.json": json.dumps(head)}).items():
            new.writestr(name, data)


def test_every_kind_of_leaf_comes_back_as_it_was(path):
    arrays = [jnp.arange(3.0), jnp.ones(2, jnp.bfloat16), jnp.zeros((0, 3)), jnp.asarray(2.0), jnp.int32(3)]
    plain = (None, True, 2**70, 0.1, float("inf"), 1j, "é</", b"\0", np.float64(1), np.eye(2).T[::-1])
    keys = jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")
    tree = {"z": arrays, "a/../b": plain, "keys": {3: keys}, "ID": np.ones(1), "id": np.zeros(1)}
    ps.save(path, tree)
    assert_same(ps.load(path), tree)
    assert list(ps.load(path)) == list(tree)
    np.testing.assert_array_equal(np.load(path)["z.0"], [0, 1, 2])


@pytest.mark.parametrize("layout", ["batch_last", "blocks", "records"])
def test_packed_arrays_keep_their_layout(path, layout):
    packed = ps.pack({"r": jnp.arange(120.0).reshape(40, 3), "k": jnp.arange(40)}, layout)
    ps.save(path, packed)
    assert_same(ps.load(path), packed)


@pytest.mark.parametrize("layout", ["batch_last", "blocks", "records"])
def test_packed_arrays_go_by_name_if_their_class_has_changed(path, layout):
    frames = Pair(a=jnp.arange(240.0).reshape(2, 40, 3), b=jnp.arange(80).reshape(2, 40))
    ps.save(path, jax.vmap(lambda pair: ps.pack(pair, layout))(frames))
    Reordered = collections.namedtuple("Pair", "b a")
    found = ps.load(path, like=[Reordered])
    assert found.layout == layout
    assert_same(ps.unpack(found), Reordered(**frames._asdict()))


def test_sharded_arrays_are_sharded_again_or_else_whole(path, monkeypatch):
    sharding = NamedSharding(jax.make_mesh((2, 2), ("x", "y")), PartitionSpec(("x", "y")))
    tree = jax.device_put((jnp.arange(8.0), jax.random.split(jax.random.key(0), 4)), sharding)
    ps.save(path, tree)
    assert all(x.sharding.is_equivalent_to(sharding, 1) for x in ps.load(path))
    assert_same(ps.load(path), tree)
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)
    assert len(ps.load(path)[0].sharding.device_set) == 1
    np.testing.assert_array_equal(ps.load(path)[0], np.arange(8.0))


@pytest.mark.smoke
def test_users_classes_and_functions_come_from_like(path, nnx):
    def made(seed):
        network = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        mine = Mine(jnp.full(2, seed), np.sin), Pair(seed, jax.tree_util.Partial(max, seed))
        return mine, network, optax.adam(0.1).init(jnp.ones(2))

    ps.save(path, made(1))
    assert_same(ps.load(path, like=made(2)), made(1))
    with pytest.raises(ValueError, match=r"refers to sin, Mine, .*like="):
        ps.load(path)
    ps.save(path, made(1)[0])
    assert_same(ps.load(path, like=[Pair, max, Mine, np.sin]), made(1)[0])


def test_the_contents_of_a_particle_file_need_no_like(path):
    path.with_name("two.csv").write_text("x,y,z,radius,heat\n0,0,0,0.5,7\n1,0,0,0.25,8\n")
    ps.save(path, particles.read(path.with_name("two.csv")))
    data = ps.load(path)
    assert data.rad.tolist() == [0.5, 0.25] and data.extra["heat"].tolist() == [7, 8]


def test_like_may_hold_shapes_in_place_of_arrays(path):
    tree = optax.adam(0.1).init(jnp.ones(2)), Mine(jnp.ones(3), np.sin)
    ps.save(path, tree)
    assert_same(ps.load(path, like=jax.eval_shape(lambda: tree)), tree)


def test_another_member_of_an_enum_does_not_stand_in(path):
    Mode = enum.Enum("Mode", "SLOW FAST")
    ps.save(path, Mine(1, Mode.FAST))
    assert ps.load(path, like=[Mine, *Mode]).f is Mode.FAST
    with pytest.raises(ValueError, match=r"refers to Mode\.FAST"):
        ps.load(path, like=Mine(1, Mode.SLOW))


def test_functions_of_one_name_are_not_mixed_up(path):
    first, second = (lambda: 1), (lambda: 2)
    ps.save(path, {"b": second, "a": first})
    assert ps.load(path, like={"a": first, "b": second})["b"] is second
    with pytest.raises(ValueError, match="has 1 of that name, not 2"):
        ps.load(path, like=second)


def test_a_field_that_was_added_takes_its_default_and_a_renamed_one_is_found(path, monkeypatch):
    def older(head):
        head["tree"]["type"]["name"] = "particles.Spring"
        head["tree"]["fields"] = {"k": 5.0, "unused": None}

    ps.save(path, particles.Hooke(kn=5.0))
    rewrite(path, older)
    monkeypatch.setitem(names.FORMER_TYPES, "particles.Spring", "particles.Hooke")
    monkeypatch.setitem(names.FORMER_FIELDS, ("particles.Spring", "k"), "kn")
    assert_same(ps.load(path), particles.Hooke(kn=5.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head: head.update(version=3), "has format 3.*upgrade"),
        (lambda head: head.update(format="other"), "not written by ps.save"),
        (lambda head: head["tree"]["fields"].update(colour=1), "field 'colour'.*upgrade"),
        (lambda head: head["tree"]["type"].update(name="particles.Future"), "particles.Future.*upgrade"),
        (lambda head: head["tree"].update({"is": "own", "name": "os.getcwd"}), "does not know"),
        (lambda head: head["tree"].update({"is": "own", "name": "particles.read"}), "does not know"),
        (lambda head: head["tree"]["fields"]["kn"].update(name="../kn"), "damaged"),
        (lambda head: head.pop("tree"), "damaged"),
    ],
)
def test_a_newer_or_altered_file_is_refused(path, change, message):
    ps.save(path, particles.Hooke(kn=jnp.ones(2)))
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"saved.npz .*{message}"):
        ps.load(path)


def test_a_cut_or_changed_file_is_refused_or_read_right(path):
    tree = {"x": np.arange(20.0)}
    ps.save(path, tree)
    whole = path.read_bytes()
    for end in range(0, len(whole), 7):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"is empty|cut short"):
            ps.load(path)
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = ps.load(path)
        except ValueError as error:
            assert "saved.npz" in str(error)
        else:
            assert_same(loaded, tree)


def test_foreign_files_are_refused(path):
    np.savez(path, x=np.ones(2))
    with pytest.raises(ValueError, match=r"ps\.save did not write"):
        ps.load(path)
    path.write_text("LAMMPS data file")
    with pytest.raises(ValueError, match=r"not written by ps\.save"):
        ps.load(path)
    with pytest.raises(ValueError, match="is a folder without"):
        ps.load(path.parent)
    with pytest.raises(FileNotFoundError):
        ps.load(path.parent / "absent")


def test_float64_is_never_rounded_silently(path):
    with jax.enable_x64(True):
        ps.save(path, jnp.ones(2))
        assert ps.load(path).dtype == np.float64
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ps.load(path)


def test_the_previous_file_is_whole_at_every_moment_of_a_save(path, monkeypatch):
    def fetch(x):
        np.testing.assert_array_equal(ps.load(path), [1, 2])  # what a kill would leave
        if x[0] == 4:
            raise KeyboardInterrupt
        return np.asarray(x)

    ps.save(path, np.array([1, 2]))
    monkeypatch.setattr(members, "on_host", fetch)
    with pytest.raises(KeyboardInterrupt):
        ps.save(path, [np.full(10**5, 3), np.full(5, 4)])
    assert os.listdir(path.parent) == [path.name]
    np.testing.assert_array_equal(ps.load(path), [1, 2])


class Metres(np.ndarray):
    pass


@pytest.mark.parametrize(
    "odd",
    [
        np.ma.array([1.0, 2.0], mask=[0, 1]),
        np.ma.masked,
        np.ones(2).view(Metres),
        np.rec.array([(1, 2.0)]),
        np.dtype(">f4"),
        np.dtype("U3"),
        np.dtype([("x", float)]),
        enum.IntEnum("Level", "LOW").LOW,
        bytearray(2),
        range(3),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_would_come_back_changed_is_refused(path, odd):
    with pytest.raises(TypeError, match=r"tree\.x\.0 is"):
        ps.save(path, {"x": [odd]})
    assert not path.exists()


def test_a_dataclass_comes_back_as_it_was_whatever_its_constructor_does(path):
    @dataclasses.dataclass
    class Tally:
        length: float
        seen: list = dataclasses.field(init=False, default_factory=list)
        report: object = dataclasses.field(init=False, default=print)

        def __post_init__(self):
            self.length /= 1000

    tally = Tally(2000)
    tally.seen.append(3)
    ps.save(path, tally)
    assert vars(ps.load(path, like=[Tally])) == vars(tally) and tally.length == 2


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"tree\.x is an array of Python objects"):
        ps.save(path, {"x": np.array([None])})
    with pytest.raises(TypeError, match=r"tree\.0\.x is a set"):
        ps.save(path, [Mine({1}, None)])
    ps.save(path, [Mine(1, frozenset([1]))])  # a static field may hold anything
    assert ps.load(path, like=Mine(2, frozenset([1])))[0] == Mine(1, frozenset([1]))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: ps.save(path, x))(1.0)
    with pytest.raises(TypeError, match="expected the path"):
        ps.save({"x": 1}, path)
    with pytest.raises(IsADirectoryError):
        ps.save(path.parent, 1)
