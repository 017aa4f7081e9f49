"""The page in headless Chromium, with the network off."""

import io
import os
import shutil

import mujoco
import numpy as np
import pytest
from PIL import Image

import pallas_sim as ps
from pallas_sim import rigid
from tests.view.scenes import ODD_NAME, ROOM, grain_system, robot_model, share_of


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 400, "height": 300}, offline=True), []
    page.set_default_timeout(120_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield page
    page.close()
    assert not problems


def screenshot(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return Image.open(io.BytesIO(page.locator("canvas").screenshot()))


def test_a_hundred_thousand_grains_can_be_scrubbed(page, tmp_path):
    r = np.random.default_rng(0).uniform(0, [10, 10, 1], (100_000, 3))
    frames = {
        "r": np.stack([r, r + np.array([0, 0, 9])]),
        "rad": np.full(len(r), 0.05),
        "time": np.array([0.5, 1]),
    }
    ps.show(frames, grain_system(), tmp_path / "a.html", color="z", cmap="bwr")
    page.goto((tmp_path / "a.html").as_uri())
    low = screenshot(page)
    page.locator("#scrub").fill("1")
    high = screenshot(page)
    assert share_of(low, 2) > 0.04 > share_of(low, 0) and share_of(high, 0) > 0.04 > share_of(high, 2)
    assert page.inner_text("#caption") == "t = 1"


def test_a_robot_plays_and_orbits_in_a_notebook_and_its_names_stay_text(page, tmp_path):
    system = rigid.load(robot_model())
    qpos = np.asarray(system.qpos0) + np.linspace(0, 2, 50)[:, None] * (np.arange(8) == 7)
    cell = ps.show(qpos, system, title=ODD_NAME, size=(380, 280))._repr_html_()
    (tmp_path / "a.html").write_text(f'<meta charset="utf-8">{cell}', encoding="utf-8")
    page.goto((tmp_path / "a.html").as_uri())
    inner = page.main_frame.child_frames[0]
    before = screenshot(inner)
    assert share_of(before, 0) > 0.03

    inner.locator("canvas").click()
    assert inner.text_content("#name") == inner.text_content("#title") == inner.title() == ODD_NAME
    assert not inner.locator("#bold").count() and not page.locator("#bold").count()

    page.mouse.move(100, 100)
    page.mouse.down()
    page.mouse.move(140, 130)
    page.mouse.up()
    assert np.mean(np.abs(np.asarray(screenshot(inner), int) - np.asarray(before)) > 30) > 0.03

    inner.click("#play")
    inner.locator("#caption", has_not_text="frame 0").wait_for()
    inner.click("#play")
    assert inner.inner_text("#play") == "Play"
    assert inner.inner_text("#caption") == f"frame {inner.input_value('#scrub')}"


def test_a_models_camera_sees_textures_and_the_sky_and_its_name_stays_text(page, tmp_path):
    spec = mujoco.MjSpec.from_string(ROOM)
    spec.camera("plan").name = ODD_NAME
    ps.show(np.zeros(1), rigid.load(spec.compile()), tmp_path / "a.html", camera=ODD_NAME)
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator("option").all_text_contents() == ["free camera", "fixed", ODD_NAME, "chase"]
    assert not page.locator("#bold").count()
    for _ in range(50):  # the textures are decoded in the background
        plan = np.asarray(screenshot(page).convert("RGB").resize((96, 64)), int)
        quarters = plan[[16, 16, 48, 48], [32, 64, 32, 64]]
        if is_ready := plan[32, 2, 1] > 200 and quarters.max(1).min() > 50:
            break
    assert is_ready and (quarters[:, 2] > quarters[:, 0] + 100).tolist() == [True, False, False, True]
    page.select_option("#cameras", "")
    assert share_of(screenshot(page), 0) > 0.15
