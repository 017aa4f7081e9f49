"""Small URDF files for the tests."""

import importlib.metadata
import pathlib

from pallas_sim import rigid

ARM = pathlib.Path(__file__).with_name("arm.urdf")


def example_robots():
    """The folder of the example-robot-data package, which only the slow tests need."""
    package = importlib.metadata.distribution("example-robot-data")
    return pathlib.Path(package.locate_file("cmeel.prefix/share/example-robot-data/robots"))


def inertial(mass=1, moments=(0.01, 0.01, 0.01)):
    x, y, z = moments
    return f'<inertial><mass value="{mass}"/><inertia ixx="{x}" iyy="{y}" izz="{z}"/></inertial>'


def joint(parent, child, kind="continuous", inside=""):
    ends = f'<parent link="{parent}"/><child link="{child}"/>'
    return f'<joint name="to_{child}" type="{kind}">{ends}{inside}</joint>'


def link(name, inside=None):
    return f'<link name="{name}">{inertial() if inside is None else inside}</link>'


def collision(shape, more=""):
    return f"<collision><geometry>{shape}</geometry>{more}</collision>"


def write(path, *parts, version=None):
    start = f'<robot name="test" version="{version}">' if version else '<robot name="test">'
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([start, *parts, "</robot>"]))
    return path


def pendulum(path, inside):
    """A link called bob, with these elements."""
    return write(path, link("base"), joint("base", "bob"), link("bob", inside))


def compiled(path, **options):
    return rigid.read_urdf(path, **options).compile()
