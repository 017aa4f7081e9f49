"""Another release of MuJoCo must not lead to a model that is silently simulated in part."""

import dataclasses
import fnmatch
import inspect
import pathlib
import tomllib

import mujoco
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.loading import extraction, unsupported
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import Options, System

CLASSES = tomllib.loads(pathlib.Path(__file__).with_name("mujoco_fields.toml").read_text(encoding="utf-8"))


def test_every_field_of_a_model_is_used_or_refused_or_harmless():
    members = [*vars(mujoco.MjModel).items(), *vars(mujoco.MjOption).items()]
    fields = {name for name, x in members if isinstance(x, property) and not name.startswith("_")}
    copied = {field.name for kind in (Source, System, Options) for field in dataclasses.fields(kind)}
    patterns = [x for reasons in CLASSES.values() for text in reasons.values() for x in text.split()]
    classed = {pattern: set(fnmatch.filter(fields - copied, pattern)) for pattern in patterns}
    assert not (fields - copied).difference(*classed.values())
    assert not [pattern for pattern, names in classed.items() if not names]


def test_the_fields_that_decide_a_refusal_are_looked_at():
    code = inspect.getsource(unsupported) + inspect.getsource(extraction)
    assert not [name for name in CLASSES["refused"]["tested"].split() if f".{name}" not in code]


def test_an_actuator_with_several_inputs_is_refused_by_name():
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><body><joint name="wrist" type="ball"/><geom size="1"/></body></worldbody>'
        '<actuator><orientation name="aim" joint="wrist"/></actuator></mujoco>'
    )
    assert model.nu > model.nactuator
    with pytest.raises(NotImplementedError, match="several inputs or none: aim"):
        rigid.load(model)


def test_a_release_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(mujoco, "__version__", "3.10.1")
    with pytest.raises(ImportError, match=r"MuJoCo 4\.2 or later, but 3\.10\.1 is installed.*pip install"):
        rigid.load("cartpole")
