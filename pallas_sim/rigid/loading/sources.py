"""Where a model comes from: the path of its file, and the parser that reads it."""

import os
import pathlib
from typing import Any

MODELS = pathlib.Path(__file__).parents[1] / "models"
_OLDEST_MUJOCO = (4, 2)  # as in pyproject.toml; earlier ones lack fields that are read


def import_mujoco() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise ImportError("reading a robot needs MuJoCo's parser: pip install 'pallas-sim[rigid]'") from error
    if tuple(map(int, mujoco.__version__.split(".")[:2])) < _OLDEST_MUJOCO:
        oldest = ".".join(map(str, _OLDEST_MUJOCO))
        raise ImportError(
            f"reading a robot needs MuJoCo {oldest} or later, but {mujoco.__version__} is installed: "
            f"pip install 'mujoco=={oldest}.*'"
        )
    return mujoco


def model_path(source: object) -> pathlib.Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected the path of a model file or a mujoco.MjModel, not {type(source).__name__}")
    if str(source).lstrip().startswith("<"):
        raise ValueError("expected a path but found XML; pass mujoco.MjModel.from_xml_string(text) instead")
    bundled = {path.stem: path for path in sorted(MODELS.glob("*.xml"))}
    path = pathlib.Path(source).expanduser()
    if not path.is_file() and str(source) not in bundled:
        raise FileNotFoundError(f"{path} is not a file, nor a bundled model ({', '.join(bundled)})")
    return path if path.is_file() else bundled[str(source)]
