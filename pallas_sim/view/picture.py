"""A Scene as a PNG, a GIF or an MP4."""

import fractions
import itertools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from tqdm import tqdm

from pallas_sim.view.framing import Shot, shot_of
from pallas_sim.view.scene import Scene, at, thinned
from pallas_sim.view.sightlines import unblocked
from pallas_sim.view.studio import Setup, traced
from pallas_sim.view.tables import Props

PAPER, INK, FAINT_INK = "#fbfaf7", "#2b2b30", "#66656b"
FINE, QUICK = (4, 8), (1, 2)  # rays from each pixel to the sun and to the sky
_GIF_FRAMES, _GIF_RATE, _MP4_RATE = 100, 25, 60  # at most
_DITHER = np.array([[-3, 1], [3, -1]], np.int16)  # Bayer's, in levels of 255
_DREGS = 0.05  # of the grains: with fewer left, a scene counts as emptied
_BT_709 = 1  # FFmpeg's number for the colours of HD video
Size = tuple[int, int]


def pictures(
    scene: Scene, frames: Iterable[int], size: Size, rays: tuple[int, int], sun: np.ndarray | None = None
) -> Iterator[Image.Image]:
    shot = shot_of(scene, size[0] / size[1])
    shot = shot if sun is None else shot._replace(sun=sun)
    with jax.enable_x64(False):
        # A model's camera may sit inside a geom, and must see out of it.
        is_free = scene.camera is None
        props = Props(unblocked(scene, shot), None if is_free else scene.sky, is_one_sided=not is_free)
    for frame in frames:
        with jax.enable_x64(False):
            tables = props.tables(scene.spheres, frame, at(shot.focus, frame))
            image = Image.fromarray(traced(tables, _setup(shot, frame, size, rays)))
        _label(image, scene, frame)
        yield image


def _setup(shot: Shot, frame: int, size: Size, rays: tuple[int, int]) -> Setup:
    camera = shot.camera
    pose = at(camera.poses, frame) - np.column_stack([np.zeros((3, 3)), at(shot.focus, frame)])
    pixel = camera.height / size[1]
    return Setup(
        pose=pose.astype(np.float32),
        size=np.array(size, np.int32),
        pixel_angle=np.float32(0 if camera.is_orthographic else pixel),
        pixel_width=np.float32(pixel if camera.is_orthographic else 0),
        sun=shot.sun.astype(np.float32),
        horizon=np.float32(shot.horizon),
        shelter=np.float32(0.15 * shot.size),
        sun_rays=np.int32(rays[0]),
        sky_rays=np.int32(rays[1]),
    )


def _label(image: Image.Image, scene: Scene, frame: int) -> None:
    """Text grows with the picture, and is pale where the picture is dark."""
    unit = max(1.0, image.height / 480)
    pen, margin = ImageDraw.Draw(image), 12 * unit
    right, bottom = image.width - margin, image.height - margin

    def write(x: float, y: float, text: str, anchor: str, ink: str = FAINT_INK, points: int = 14) -> None:
        if text:
            font = ImageFont.load_default(points * unit)
            behind = image.crop(pen.textbbox((x, y), text, font, anchor)).convert("L")
            is_dark = behind.width and np.asarray(behind).mean() < 150
            pen.text((x, y), text, PAPER if is_dark else ink, font, anchor)

    write(margin, margin, scene.title, "la", INK, 18)
    write(margin, bottom, scene.captions[frame], "ls")
    if (legend := scene.legend) and scene.spheres and scene.spheres.rad.any():
        ramp = Image.fromarray(np.rint(255 * scene.spheres.palette[None]).astype(np.uint8))
        left = right - 120 * unit
        image.paste(
            ramp.resize((round(120 * unit), round(8 * unit))), (round(left), round(bottom - 24 * unit))
        )
        write((left + right) / 2, bottom - 30 * unit, " ".join(legend.label.split()), "ms")
        write(left, bottom, legend.ends[0], "ls")
        write(right, bottom, legend.ends[1], "rs")


def _with_progress(images: Iterable[Image.Image], count: int) -> Iterable[Image.Image]:
    """A bar appears on a terminal, if it takes a while."""
    return tqdm(images, total=count, unit="frame", delay=5, leave=False, disable=None)


def write_png(path: pathlib.Path, scene: Scene, size: Size, fps: float | None) -> None:
    (image,) = pictures(scene.as_still(), [_still_frame(scene)], size, FINE)
    image.save(path, "PNG")


def _still_frame(scene: Scene) -> int:
    """The last one. If nearly all grains have left by then, as from a hopper, the last with half of them."""
    counts = np.zeros(1) if scene.spheres is None else np.count_nonzero(scene.spheres.rad, axis=1)
    if counts[-1] >= _DREGS * counts.max():
        return len(scene.captions) - 1
    return int(np.flatnonzero(counts >= counts.max() / 2)[-1])


def write_gif(path: pathlib.Path, scene: Scene, size: Size, fps: float | None) -> None:
    count = len(scene.captions)
    frames = thinned(count, min(_GIF_FRAMES, int(np.ceil(count * _GIF_RATE / scene.rate))))
    images = list(_with_progress(pictures(scene, frames, size, QUICK), len(frames)))
    # One palette for all frames: what stands still then neither flickers nor takes room.
    samples = np.concatenate([np.asarray(images[k]) for k in thinned(len(images), 4)])
    palette = Image.fromarray(samples).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2000)
    first, *rest = (_dithered(image).quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    pause = int(np.clip(1000 * count / len(frames) / scene.rate, 20, 200 if fps is None else 60_000))
    first.save(path, "GIF", save_all=True, append_images=rest, duration=pause, loop=0)


def _dithered(image: Image.Image) -> Image.Image:
    """A fixed pattern hides the bands of a small palette. Diffused errors would flicker."""
    rgb = np.asarray(image, np.int16)
    lines, columns = np.ogrid[: image.height, : image.width]
    is_paper = (rgb == ImageColor.getrgb(PAPER)).all(2)
    offsets = np.where(is_paper, 0, _DITHER[lines % 2, columns % 2])
    return Image.fromarray(np.clip(rgb + offsets[..., None], 0, 255).astype(np.uint8))


def video_library() -> Any:
    try:
        import av
    except ImportError as error:
        raise ImportError(
            "an MP4 needs PyAV; install it with: pip install 'pallas-sim[video]', or write a .gif"
        ) from error
    return av


def write_mp4(path: pathlib.Path, scene: Scene, size: Size, fps: float | None) -> None:
    """Every frame of the run, each of which is encoded as soon as it is drawn."""
    av = video_library()
    count, rate = scene.reel[:2] if scene.reel else (len(scene.captions), scene.rate)
    size = size[0] + size[0] % 2, size[1] + size[1] % 2  # H.264 keeps one colour for 2 x 2 pixels
    sun = shot_of(scene, size[0] / size[1]).sun  # it must not jump from one stretch to the next
    stretches = (pictures(part, range(len(part.captions)), size, QUICK, sun) for part in scene.in_full())
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as film:
        ratio = fractions.Fraction(fps or min(rate, _MP4_RATE)).limit_denominator(1001)
        stream = film.add_stream("h264", ratio, {"crf": "18"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *size, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT_709
        for image in _with_progress(itertools.chain.from_iterable(stretches), count):
            frame = av.VideoFrame.from_image(image).reformat(format="yuv420p", dst_colorspace="ITU709")
            film.mux(stream.encode(frame))
        film.mux(stream.encode())
