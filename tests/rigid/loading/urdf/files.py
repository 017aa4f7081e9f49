"""Small URDF files for the tests."""

import pathlib

from pallas_sim import rigid

ARM = pathlib.Path(__file__).with_name("arm.urdf")


def inertial(mass=1, moments=(0.01, 0.01, 0.01)):
    x, y, z = moments
    return f'<inertial><mass value="{mass}"/><inertia ixx="{x}" iyy="{y}" izz="{z}"/></inertial>'


def joint(parent, child, kind="continuous", inside=""):
    ends = f'<parent link="{parent}"/><child link="{child}"/>'
    return f'<joint name="to_{child}" type="{kind}">{ends}{inside}</joint>'


def link(name, inside=None):
    return f'<link name="{name}">{inertial() if inside is None else inside}</link>'


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(['<robot name="test">', *parts, "</robot>"]))
    return path


def pendulum(path, inside):
    """A link called bob, with these elements."""
    return write(path, link("base"), joint("base", "bob"), link("bob", inside))


def compiled(path, **options):
    return rigid.read_urdf(path, **options).compile()
