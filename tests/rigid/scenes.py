"""Models for the tests: stacks of boxes, and seeded random trees that use every supported feature."""

import pathlib
import warnings

import mujoco
import numpy as np

WORKSHOP = pathlib.Path(__file__).with_name("workshop.xml")


def workshop(**option):
    model = mujoco.MjModel.from_xml_path(str(WORKSHOP))
    for name, value in option.items():
        setattr(model.opt, name, value)
    return model


def model_of(body, extra="", option=""):
    return mujoco.MjModel.from_xml_string(f"<mujoco>{option}<worldbody>{body}</worldbody>{extra}</mujoco>")


FLOOR = '<geom name="floor" type="plane" size="0 0 1"/>'


def stack(count, half=0.05):
    box = '<body pos="0 0 {z}"><freejoint/><geom type="box" size="{s} {s} {s}"/></body>'
    return model_of(FLOOR + "".join(box.format(z=half * (2 * k + 1), s=half) for k in range(count)))


def numbers(values):
    return " ".join(f"{value:.6g}" for value in np.ravel(values))


class RandomScene:
    """Three trees over a tilted floor: one on a free joint, one fixed to the world, and a loose body."""

    JOINTS = (["hinge"], ["ball"], ["slide", "hinge"], [], ["hinge", "hinge"], ["hinge", "ball", "slide"])

    def __init__(self, seed, shapes):
        self.rng = np.random.default_rng(seed)
        self.shapes, self.joints, self.geoms, self.bodies = shapes, [], [], []
        self.layouts = [self.JOINTS[k] for k in self.rng.permutation(len(self.JOINTS))]

    def draw(self, low, high):
        return numbers(self.rng.uniform(low, high))

    def softness(self, suffix=""):
        direct = self.rng.random() < 0.3
        solref = self.draw([-3000, -120], [-1000, -60]) if direct else self.draw([0.002, 0.7], [0.04, 1.3])
        solimp = self.draw([0.6, 0.9, 0.001, 0.2, 1], [0.9, 0.99, 0.02, 0.8, 4])
        return f'solref{suffix}="{solref}" solimp{suffix}="{solimp}"'

    def pose(self, reach):
        return f'pos="{self.draw([-reach] * 3, reach)}" quat="{numbers(self.rng.normal(size=4))}"'

    def geom(self):
        shape = self.shapes[len(self.geoms) % len(self.shapes)]
        self.geoms.append(f"g{len(self.geoms)}")
        return (
            f'<geom name="{self.geoms[-1]}" type="{shape}" size="{self.draw([0.04] * 3, 0.1)}" '
            f"{self.pose(0.05)} "
            f'condim="{self.rng.choice([1, 3])}" priority="{self.rng.choice([0, 0, 1])}" {self.softness()} '
            f'friction="{self.draw(0.3, 1.2)}" margin="{self.draw(0, 0.004)}" gap="{self.draw(0, 0.004)}" '
            f'contype="{self.rng.choice([1, 2, 3])}" conaffinity="{self.rng.choice([1, 2, 3])}"/>'
        )

    def joint(self, kind):
        self.joints.append((f"j{len(self.joints)}", kind))
        span = {"hinge": self.draw([-25, 5], [-5, 25]), "slide": "-0.02 0.03", "ball": "0 20", "free": "0 0"}
        return (
            f'<joint name="{self.joints[-1][0]}" type="{kind}" range="{span[kind]}" {self.softness("limit")} '
            f'pos="{self.draw([-0.05] * 3, 0.05) if kind != "free" else "0 0 0"}" '
            f'axis="{numbers(self.rng.normal(size=3))}" armature="{self.draw(0.002, 0.02)}" '
            f'damping="{self.draw([0] * 3, [0.3, 0.02, 0.002])}" '
            f'stiffness="{self.draw([0] * 3, [2, 0.5, 0.5])}" '
            f'frictionloss="{self.rng.choice([0, 0.1])}" {self.softness("friction")} '
            f'margin="{self.draw(0, 0.01)}" '
            f'actuatorgravcomp="{self.rng.choice(["true", "false"])}" '
            + ('ref="3" springref="-8" actuatorfrcrange="-1.5 2"/>' if kind == "hinge" else "/>")
        )

    def body(self, place, kinds, children=""):
        self.bodies.append(f"b{len(self.bodies)}")
        inside = "".join(map(self.joint, kinds)) + self.geom() + self.geom() + children
        return f'<body name="{self.bodies[-1]}" {place} gravcomp="{self.draw(0, 0.5)}">{inside}</body>'

    def limb(self, length):
        below = self.limb(length - 1) if length > 1 else ""
        return self.body(self.pose(0.17), self.layouts.pop(), below)

    def actuator(self, joint, kind):
        target = f'{self.rng.choice(["joint", "jointinparent"])}="{joint}" gear="{self.draw([0.5] * 6, 1.5)}"'
        styles = [
            f'<motor {target} ctrlrange="-0.6 0.8" damping="0.05 0.01" armature="0.003" group="2"/>',
            f'<position {target} kp="4" kv="0.3" forcerange="-2 3"/>',
            f'<velocity {target} kv="0.5" ctrlrange="-0.5 0.5"/>',
            f'<general {target} gaintype="affine" gainprm="1 0.3 -0.1" biastype="affine" '
            'biasprm="0.1 -1 -0.2" ctrlrange="-0.7 0.7"/>',
        ]
        if kind == "free":
            styles[0] = f"<motor {target}/>"
        return "".join(self.rng.choice(styles, 2, replace=False))

    def model(self, option, flags):
        world = '<geom name="floor" type="plane" size="0 0 1" euler="4 -3 0" contype="3" conaffinity="3"/>'
        world += self.body('pos="0 0 0.25"', ["free"], self.limb(2) + self.limb(2))
        world += self.body('pos="0.22 0 0.15"', [], self.limb(2))
        world += self.body('pos="0.05 0.1 0.5"', ["free"])
        contact = (
            f'<exclude body1="{self.bodies[0]}" body2="{self.bodies[3]}"/>'
            f'<pair geom1="g3" geom2="floor" friction="0.9 0.4" margin="0.01" gap="0.003" {self.softness()}/>'
            '<pair geom1="g2" geom2="g0" condim="1" margin="0.02"/>'
        )
        actuators = "".join(self.actuator(*joint) for joint in self.joints)
        settings = (
            f'<option timestep="0.003" impratio="2" gravity="0.3 0 -9" {option}><flag {flags}/></option>'
        )
        return model_of(world, f"<contact>{contact}</contact><actuator>{actuators}</actuator>", settings)


def random_scene(seed, option="", flags="", shapes=("sphere", "capsule")):
    return RandomScene(seed, shapes).model(option, flags)


def scattered_boxes(count, option=""):
    """Tilted boxes that fall on a floor, well apart."""
    rng, side = np.random.default_rng(0), int(np.ceil(count**0.5))
    bodies = [
        f'<body pos="{k % side / 2} {k // side / 2} {rng.uniform(0.1, 0.2)}" '
        f'quat="{numbers(rng.normal(size=4))}"><freejoint/>'
        f'<geom type="box" size="{numbers(rng.uniform(0.03, 0.06, 3))}"/></body>'
        for k in range(count)
    ]
    return model_of(FLOOR + "".join(bodies), option=option)


def anatomy(change=lambda spec: None, **option):
    spec = mujoco.MjSpec.from_file(str(WORKSHOP.with_name("anatomy.xml")))
    change(spec)
    for name, value in option.items():
        setattr(spec.option, name, value)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*spanning multiple kinematic branches")
        return spec.compile()
