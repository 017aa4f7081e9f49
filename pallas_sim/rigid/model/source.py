"""The fixed part of a model as MuJoCo's compiler gives it, from which every table is derived.

Files hold a Source in place of the tables, so its fields are part of the file format. A field that is added
needs a default that means "this model has no such feature", since that is what older files get.
"""

# ruff: noqa: RUF009  # `_rows` gives a dataclasses.field

import dataclasses
from typing import Any

import numpy as np
from numpy import ndarray

from pallas_sim.rigid.model.tables import MUSCLE, MUSCLE_LAW


def _rows(count: str, *item: int, fill: float | tuple[float, ...] | None = None) -> Any:
    """An array with one item for each of `count` elements. With `fill`, it may be left out."""
    metadata = {"count": count, "item": item, "fill": fill}
    if fill is None:
        return dataclasses.field(metadata=metadata)
    return dataclasses.field(metadata=metadata, default=None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Source:
    """Unless a comment says otherwise, a field is a copy of the mjModel field of the same name."""

    name: str  # of the model
    names: dict[str, tuple[str, ...]]  # of each kind of element; "" for one without a name
    disabled: tuple[str, ...]  # MuJoCo's disable flags, in lower case
    override: bool  # its enable flag of that name
    disableactuator: int  # from its options

    nq: int
    nv: int
    nu: int
    nactuator: int
    na: int
    nbody: int
    nmocap: int
    ntree: int
    njnt: int
    ngeom: int
    nsite: int
    ncam: int
    nlight: int = 0
    nmat: int
    nmesh: int
    nmeshvert: int
    nmeshface: int
    nmeshpoly: int
    nmeshpolyvert: int
    nhfield: int
    nhfielddata: int
    npair: int
    nexclude: int = 0
    neq: int
    ntendon: int
    nwrap: int
    nsensor: int
    nsensordata: int
    nhistory: int = 0
    nkey: int

    body_parentid: ndarray = _rows("nbody")
    body_weldid: ndarray = _rows("nbody")
    body_mocapid: ndarray = _rows("nbody")
    body_dofadr: ndarray = _rows("nbody")
    body_dofnum: ndarray = _rows("nbody")
    body_simple: ndarray = _rows("nbody")
    tree_dofnum: ndarray = _rows("ntree")

    jnt_type: ndarray = _rows("njnt")
    jnt_bodyid: ndarray = _rows("njnt")
    jnt_qposadr: ndarray = _rows("njnt")
    jnt_dofadr: ndarray = _rows("njnt")
    jnt_limited: ndarray = _rows("njnt")
    jnt_range: ndarray = _rows("njnt", 2, fill=np.nan)  # as loaded
    jnt_actfrclimited: ndarray = _rows("njnt")
    jnt_actgravcomp: ndarray = _rows("njnt")

    dof_bodyid: ndarray = _rows("nv")
    dof_jntid: ndarray = _rows("nv")
    dof_parentid: ndarray = _rows("nv")
    dof_treeid: ndarray = _rows("nv")
    dof_simplenum: ndarray = _rows("nv")

    geom_type: ndarray = _rows("ngeom")
    geom_bodyid: ndarray = _rows("ngeom")
    geom_dataid: ndarray = _rows("ngeom")
    geom_condim: ndarray = _rows("ngeom")
    geom_priority: ndarray = _rows("ngeom")
    geom_contype: ndarray = _rows("ngeom", fill=0)
    geom_conaffinity: ndarray = _rows("ngeom", fill=0)
    geom_size: ndarray = _rows("ngeom", 3)  # as loaded; a mesh is stretched as much as its size is changed
    geom_rbound: ndarray = _rows("ngeom")
    geom_fluidshape: ndarray = _rows("ngeom", fill=0)  # not MuJoCo's: whether the ellipsoid model applies
    geom_group: ndarray = _rows("ngeom")
    geom_rgba: ndarray = _rows("ngeom", 4)
    geom_matid: ndarray = _rows("ngeom")
    mat_rgba: ndarray = _rows("nmat", 4)
    # Not MuJoCo's. What each geom has of its material, and the textures that are used.
    geom_finish: ndarray = _rows(
        "ngeom", 4, fill=(0, 0.5, 0.5, 0)
    )  # emission, specular, shininess, reflectance
    geom_texture: ndarray = _rows("ngeom", fill=-1)
    geom_texcube: ndarray = _rows("ngeom", fill=False)
    geom_texrepeat: ndarray = _rows("ngeom", 2, fill=1.0)
    geom_texuniform: ndarray = _rows("ngeom", fill=False)
    textures: tuple[ndarray, ...] = ()  # each (1 or 6, side, side, 3) uint8; the side is a power of two
    skybox: int = -1  # a texture
    # Not MuJoCo's. In a stack of models, the fields of geoms that differ, with a first axis of variants.
    varied: dict[str, ndarray] = dataclasses.field(default_factory=dict)

    site_type: ndarray = _rows("nsite")
    site_bodyid: ndarray = _rows("nsite")
    site_dataid: ndarray = _rows("nsite", fill=-1)
    site_size: ndarray = _rows("nsite", 3, fill=1.0)  # as loaded
    cam_bodyid: ndarray = _rows("ncam")
    cam_mode: ndarray = _rows("ncam", fill=0)
    cam_targetbodyid: ndarray = _rows("ncam", fill=-1)
    cam_projection: ndarray = _rows("ncam", fill=0)
    cam_resolution: ndarray = _rows("ncam", 2, fill=1)
    # As loaded. The System has them as leaves only if a sensor reads them.
    cam_fovy: ndarray = _rows("ncam", fill=45.0)
    cam_sensorsize: ndarray = _rows("ncam", 2, fill=0.0)
    cam_intrinsic: ndarray = _rows("ncam", 4, fill=0.0)
    cam_pos0: ndarray = _rows("ncam", 3, fill=np.nan)
    cam_poscom0: ndarray = _rows("ncam", 3, fill=np.nan)
    cam_mat0: ndarray = _rows("ncam", 9, fill=np.nan)
    # From its statistics and its visual settings: the free camera, in m and degrees.
    extent: float | None = None
    center: ndarray | None = None  # (3,)
    fovy: float = 45.0
    azimuth: float = 90.0
    elevation: float = -45.0

    light_type: ndarray = _rows("nlight", fill=0)
    light_active: ndarray = _rows("nlight", fill=0)
    light_castshadow: ndarray = _rows("nlight", fill=0)
    light_bodyid: ndarray = _rows("nlight", fill=0)
    light_mode: ndarray = _rows("nlight", fill=0)
    light_targetbodyid: ndarray = _rows("nlight", fill=-1)
    light_pos: ndarray = _rows("nlight", 3, fill=0.0)
    light_dir: ndarray = _rows("nlight", 3, fill=0.0)
    light_pos0: ndarray = _rows("nlight", 3, fill=0.0)
    light_poscom0: ndarray = _rows("nlight", 3, fill=0.0)
    light_dir0: ndarray = _rows("nlight", 3, fill=0.0)
    light_ambient: ndarray = _rows("nlight", 3, fill=0.0)
    light_diffuse: ndarray = _rows("nlight", 3, fill=0.0)
    light_specular: ndarray = _rows("nlight", 3, fill=0.0)
    light_attenuation: ndarray = _rows("nlight", 3, fill=0.0)
    light_cutoff: ndarray = _rows("nlight", fill=0.0)
    light_exponent: ndarray = _rows("nlight", fill=0.0)
    headlight: ndarray | None = None  # not MuJoCo's: (3, 3) its ambient, diffuse and specular colours

    mesh_vertadr: ndarray = _rows("nmesh")
    mesh_vertnum: ndarray = _rows("nmesh")
    mesh_faceadr: ndarray = _rows("nmesh")
    mesh_facenum: ndarray = _rows("nmesh")
    mesh_polyadr: ndarray = _rows("nmesh")
    mesh_polynum: ndarray = _rows("nmesh")
    mesh_pos: ndarray = _rows("nmesh", 3, fill=0.0)
    mesh_quat: ndarray = _rows("nmesh", 4, fill=1.0)
    mesh_vert: ndarray = _rows("nmeshvert", 3)
    mesh_face: ndarray = _rows("nmeshface", 3)
    # Not MuJoCo's. (nmeshface, 3, 2) each corner's place in its texture; NaN in a mesh without.
    mesh_uv: ndarray | None = None
    mesh_polynormal: ndarray = _rows("nmeshpoly", 3)
    mesh_polyvertadr: ndarray = _rows("nmeshpoly")
    mesh_polyvertnum: ndarray = _rows("nmeshpoly")
    mesh_polyvert: ndarray = _rows("nmeshpolyvert")

    hfield_adr: ndarray = _rows("nhfield")
    hfield_nrow: ndarray = _rows("nhfield")
    hfield_ncol: ndarray = _rows("nhfield")

    pair_dim: ndarray = _rows("npair")
    pair_geom1: ndarray = _rows("npair")
    pair_geom2: ndarray = _rows("npair")
    exclude_signature: ndarray = _rows("nexclude", fill=0)
    # Not MuJoCo's. (n, 2) the geoms that may touch, if they are given in place of the masks and exclusions.
    allowed_pairs: ndarray | None = None

    eq_type: ndarray = _rows("neq")
    eq_objtype: ndarray = _rows("neq")
    eq_obj1id: ndarray = _rows("neq")
    eq_obj2id: ndarray = _rows("neq")
    eq_active0: ndarray = _rows("neq")

    tendon_adr: ndarray = _rows("ntendon")
    tendon_num: ndarray = _rows("ntendon")
    tendon_limited: ndarray = _rows("ntendon")
    tendon_range: ndarray = _rows("ntendon", 2, fill=np.nan)  # as loaded
    tendon_actfrclimited: ndarray = _rows("ntendon")
    wrap_type: ndarray = _rows("nwrap")
    wrap_objid: ndarray = _rows("nwrap")
    wrap_sidesite: ndarray = _rows("nwrap", fill=-1)  # not MuJoCo's, which keeps it in wrap_prm

    actuator_trntype: ndarray = _rows("nactuator")
    actuator_trnid: ndarray = _rows("nactuator", 2)
    actuator_dyntype: ndarray = _rows("nactuator")
    actuator_gaintype: ndarray = _rows("nactuator")
    actuator_biastype: ndarray = _rows("nactuator")
    actuator_group: ndarray = _rows("nactuator")
    actuator_actadr: ndarray = _rows("nactuator")
    actuator_actnum: ndarray = _rows("nactuator")
    actuator_actearly: ndarray = _rows("nactuator")
    actuator_actlimited: ndarray = _rows("nactuator")
    actuator_ctrllimited: ndarray = _rows("nu")
    actuator_forcelimited: ndarray = _rows("nactuator")
    actuator_history: ndarray = _rows("nactuator", 2, fill=0)
    actuator_historyadr: ndarray = _rows("nactuator", fill=-1)

    # These three hold the names of MuJoCo's enums, such as "gyro" and "site", since its releases renumber
    # them. A sensor of the type "unknown" reads NaN, and one of the type "zero" reads 0.
    sensor_type: ndarray = _rows("nsensor")
    sensor_objtype: ndarray = _rows("nsensor")
    sensor_reftype: ndarray = _rows("nsensor")
    sensor_objid: ndarray = _rows("nsensor")
    sensor_refid: ndarray = _rows("nsensor")
    sensor_datatype: ndarray = _rows("nsensor")
    sensor_adr: ndarray = _rows("nsensor")
    sensor_dim: ndarray = _rows("nsensor")
    sensor_intprm: ndarray = _rows("nsensor", 3, fill=0)
    sensor_history: ndarray = _rows("nsensor", 2, fill=0)
    sensor_historyadr: ndarray = _rows("nsensor", fill=-1)
    # Not MuJoCo's. (n, 3, 3) each point of each tactile sensor in turn, and its two tangents or zeros.
    taxels: ndarray | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not field.metadata:
                continue
            shape = (getattr(self, field.metadata["count"]), *field.metadata["item"])
            if getattr(self, field.name) is None and field.metadata["fill"] is not None:
                object.__setattr__(self, field.name, np.full(shape, field.metadata["fill"]))
            if (found := np.shape(getattr(self, field.name))) != shape:
                raise ValueError(f"{field.name} has shape {found} but needs {shape}")
        # The builders walk from children to their parents, which must come to an end.
        if (self.dof_parentid >= np.arange(self.nv)).any() or (
            self.body_parentid > np.arange(self.nbody)
        ).any():
            raise ValueError("a body or a DoF comes before its parent")

    @classmethod
    def rows_of(cls, count: str) -> list[str]:
        """The fields that have a row for each of `count` elements."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("count") == count]

    @property
    def nvariant(self) -> int:
        return max(map(len, self.varied.values()), default=1)

    def variant(self, k: int) -> "Source":
        own: dict[str, Any] = {name: values[k] for name, values in self.varied.items()}
        return dataclasses.replace(self, varied={}, **own) if own else self

    def shapes(self, name: str) -> ndarray:
        """A field of the geoms, for one variant after another."""
        return np.concatenate(self.varied.get(name, [getattr(self, name)] * self.nvariant))

    def vertices_of(self, mesh: int) -> ndarray:
        return self.mesh_vert[self.mesh_vertadr[mesh] :][: self.mesh_vertnum[mesh]].astype(float)

    @property
    def has_muscles(self) -> bool:
        laws = np.concatenate([self.actuator_gaintype, self.actuator_biastype])
        return MUSCLE_LAW in laws or MUSCLE in self.actuator_dyntype

    @property
    def ngain(self) -> int:
        """The columns of actuator_gainprm and of actuator_biasprm that are kept."""
        return 9 if self.has_muscles else 3

    @property
    def ndyn(self) -> int:
        """Those of actuator_dynprm."""
        return 3 if self.has_muscles else 1

    @property
    def nmpos(self) -> int:
        """The numbers in a keyframe's mocap positions."""
        return 3 * self.nmocap

    @property
    def nmquat(self) -> int:
        return 4 * self.nmocap
