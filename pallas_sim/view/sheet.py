"""Lays out a Scene's frames side by side, as one captioned picture."""

import dataclasses

from PIL import Image, ImageDraw, ImageFont

from pallas_sim.view.picture import FAINT_INK, INK, PAPER, pictures
from pallas_sim.view.scene import Scene

_PANEL = (900, 560)
_RAYS = 1, 3  # from each pixel to the sun and to the sky
_COLUMNS = 2
_MARGIN, _HEADING = 30, 70


def draw_sheet(scene: Scene) -> Image.Image:
    (width, height), rows = _PANEL, -(-len(scene.captions) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * width + 2 * _MARGIN, rows * height + _HEADING + _MARGIN), PAPER)
    pen = ImageDraw.Draw(sheet)
    pen.text((2 * _MARGIN, _MARGIN), scene.title, INK, ImageFont.load_default(30))
    bare = dataclasses.replace(scene, title="", captions=[""] * len(scene.captions))
    panels = pictures(bare, range(len(scene.captions)), _PANEL, _RAYS)
    for k, (caption, panel) in enumerate(zip(scene.captions, panels)):
        x, y = _MARGIN + k % _COLUMNS * width, _HEADING + k // _COLUMNS * height
        sheet.paste(panel, (x, y))
        pen.text((x + _MARGIN, y + height - _MARGIN), caption, FAINT_INK, ImageFont.load_default(26), "ls")
    return sheet
