"""A Scene as a PNG or a GIF."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pallas_sim.view.raster import Camera, direction
from pallas_sim.view.scene import Scene, corners, thinned
from pallas_sim.view.shading import SKY_LIGHTS, draw

PAPER, INK, FAINT_INK = "#fbfaf7", "#2b2b30", "#77767c"
_GIF_FRAMES, _GIF_RATE = 100, 25  # at most
_MARGIN = 12


def picture(scene: Scene, frame: int, size: tuple[int, int], is_quick: bool = False) -> Image.Image:
    bounds = scene.bounds if scene.shift is None else scene.bounds + scene.shift[frame]
    oversampling, sky_lights = (1.5, 0) if is_quick else (2, SKY_LIGHTS)
    fine, pad = (
        (int(oversampling * size[0]), int(oversampling * size[1])),
        0.06 * np.ptp(bounds, axis=0).max(),
    )
    camera = Camera.framing(corners(bounds), direction(*scene.angles), fine, pad or 1.0)
    image = Image.new("RGBA", fine, PAPER)
    image.alpha_composite(draw(scene, frame, camera, sky_lights))
    image = image.convert("RGB").resize(size, Image.Resampling.HAMMING)
    _label(image, scene, frame)
    return image


def _label(image: Image.Image, scene: Scene, frame: int) -> None:
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    right, bottom = image.width - _MARGIN, image.height - _MARGIN
    pen.text((_MARGIN, _MARGIN), scene.title, INK, ImageFont.load_default(18))
    pen.text((_MARGIN, bottom), scene.captions[frame], FAINT_INK, font, "ls")
    if (legend := scene.legend) and scene.spheres:
        ramp = Image.fromarray(np.rint(255 * scene.spheres.palette[None]).astype(np.uint8))
        image.paste(ramp.resize((120, 8)), (right - 120, bottom - 24))
        pen.text((right - 60, bottom - 30), " ".join(legend.label.split()), FAINT_INK, font, "ms")
        pen.text((right - 120, bottom), f"{legend.low:.3g}", FAINT_INK, font, "ls")
        pen.text((right, bottom), f"{legend.high:.3g}", FAINT_INK, font, "rs")


def write_png(file: BinaryIO, scene: Scene, size: tuple[int, int]) -> None:
    picture(scene, len(scene.captions) - 1, size).save(file, "PNG")


def write_gif(file: BinaryIO, scene: Scene, size: tuple[int, int]) -> None:
    count = len(scene.captions)
    frames = thinned(count, min(_GIF_FRAMES, int(np.ceil(count * _GIF_RATE / scene.rate))))
    images = [picture(scene, frame, size, is_quick=True) for frame in frames]
    # One palette for all frames: what stands still then neither flickers nor takes room.
    samples = np.concatenate([np.asarray(images[k]) for k in thinned(len(images), 4)])
    palette = Image.fromarray(samples).quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    pause = int(np.clip(1000 * count / len(frames) / scene.rate, 20, 200))
    first.save(file, "GIF", save_all=True, append_images=rest, duration=pause, loop=0)
