"""Lays out several views of spheres in an open box as one captioned picture."""

import itertools
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pallas_sim.view.spheres import Camera, direction, draw_spheres

_PANEL = (900, 560)
_OVERSAMPLING = 2
_COLUMNS = 2
_MARGIN, _HEADING = 30, 70
_PAPER, _INK, _FAINT_INK = "#fbfaf7", "#2b2b30", "#77767c"
_WALLS, _EDGE = ("#e4e3e2", "#efeeec", "#d9d8d6"), "#cfcecc"


def draw_sheet(
    views: Mapping[str, np.ndarray], rad: np.ndarray, colours: np.ndarray, box: np.ndarray, title: str
) -> Image.Image:
    """One panel per caption and (n, 3) positions in `views`. The box reaches from the origin to `box`."""
    width, height = _PANEL
    corners = np.array(list(itertools.product((0, 1), repeat=3))) * box
    size = (_OVERSAMPLING * width, _OVERSAMPLING * height)
    camera = Camera.framing(corners, direction(-64, 19), size, pad=0.03 * box.max())

    rows = -(-len(views) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * width + 2 * _MARGIN, rows * height + _HEADING + _MARGIN), _PAPER)
    pen = ImageDraw.Draw(sheet)
    pen.text((2 * _MARGIN, _MARGIN), title, _INK, ImageFont.load_default(30))
    for k, (caption, r) in enumerate(views.items()):
        panel = _far_walls(camera, corners)
        panel.alpha_composite(draw_spheres(r, rad, colours, camera))
        x, y = _MARGIN + k % _COLUMNS * width, _HEADING + k // _COLUMNS * height
        sheet.paste(panel.reduce(_OVERSAMPLING), (x, y))
        pen.text((x + _MARGIN, y + height - _MARGIN), caption, _FAINT_INK, ImageFont.load_default(26), "ls")
    return sheet


def _far_walls(camera: Camera, corners: np.ndarray) -> Image.Image:
    """The three faces of the box that lie behind its content."""
    image = Image.new("RGBA", camera.size, _PAPER)
    grid = camera.project(corners)[:, :2].reshape(2, 2, 2, 2)
    for axis, fill in enumerate(_WALLS):
        face = grid.take(int(camera.axes[2, axis] < 0), axis).reshape(4, 2)[[0, 1, 3, 2]]
        ImageDraw.Draw(image).polygon(face.ravel().tolist(), fill, _EDGE, _OVERSAMPLING)
    return image
