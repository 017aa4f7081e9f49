"""A file that the first release wrote."""

import inspect
import pathlib

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.saving import format_1, names
from tests.saving.samples import SAMPLES, STEPS, motion, step_of

VERSION_1 = pathlib.Path(__file__).with_name("version_1.npz")
MIGRATED = format_1.ROBOT_TABLES | {"rigid.System", "particles.Neighbors"}
MIGRATED |= {f"particles.{x}" for x in ("Anchor", "FaceLinks", "FaceList", "Frame", "Large", "Links")}
QUICK = ("gas", "robots")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SAMPLES]
)
def test_a_file_of_version_1_steps_on_as_it_did_then(name):
    state, system, expected = ps.load(VERSION_1)[name]
    final = step_of(state)(state, system, STEPS)
    ps.check(final)
    np.testing.assert_allclose(motion(final), expected, atol=1e-3 * np.abs(expected).max())  # float32


def test_all_of_that_file_opens_and_shows():
    for state, system, _ in ps.load(VERSION_1).values():
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((state, system)))
        if isinstance(state, particles.State):
            assert "iframe" in ps.show(state, system)._repr_html_()


def test_every_type_and_field_of_version_1_is_still_understood():
    """Also those that the file has no example of. A field that was added since needs a default."""
    for line in VERSION_1.with_name("version_1_types.txt").read_text(encoding="utf-8").splitlines():
        name, *saved = line.split()
        if name in MIGRATED:
            continue
        fields = {names.FORMER_FIELDS.get((name, field), field) for field in saved} - {None}
        kind = names.find(names.FORMER_TYPES.get(name, name), fields)
        assert kind is not None, f"{name} is gone; add it to FORMER_TYPES"
        try:
            inspect.signature(kind).bind(**dict.fromkeys(fields))
        except TypeError as error:
            pytest.fail(f"{name} no longer takes its saved fields: {error}")
