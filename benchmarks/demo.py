"""Films of the shipped agents at play. Nothing is trained. `make demo` runs this file.

The agents see their own small frames. A second simulator shows the same moments at a larger size, for you.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import tyro
import vizdoom
from matplotlib import colormaps
from pictures import expected_change, mssa, newest_frames, unreal, watch
from PIL import Image, ImageDraw, ImageFont

AGENTS = Path(__file__).resolve().parents[1] / "agents"
SCENES = {
    "train": "where it trained",
    "color_easy": "slightly different colours",
    "color_hard": "very different colours",
    "video": "a film in place of the sky",
    "video_hard": "a film in place of the sky and the floor",
}
SIDE, LINE, GAP = 320, 32, 4  # pixels of a walker's panel, of a line of text, and between panels
LOOP_FRAMES = 24  # of each scene in the GIF, which should stay under 1.5 MB
font = cache(ImageFont.load_default)


class Panel(NamedTuple):
    caption: str
    picture: np.ndarray  # [H, W, 3], uint8
    seen: np.ndarray | None = None  # the agent's own frame, which is set into a corner


def compose(title: str, panels: Iterable[Panel]) -> Image.Image:
    """Two panels side by side, under a title and over their captions."""
    height, width, _ = (panels := list(panels))[0].picture.shape
    image = Image.new("RGB", (2 * width + GAP, height + 2 * LINE), "#181818")
    write = partial(ImageDraw.Draw(image).text, anchor="mm", font=font(20))
    write((image.width / 2, LINE / 2), title)
    for left, panel in zip((0, width + GAP), panels, strict=True):
        image.paste(Image.fromarray(panel.picture), (left, LINE))
        if panel.seen is not None:
            image.paste(
                Image.fromarray(np.pad(panel.seen, [(1, 1), (1, 1), (0, 0)], constant_values=255)), (left, LINE)
            )
        write((left + width / 2, height + 1.5 * LINE), panel.caption)
    return image


def write_film(path: Path, images: Iterable[Image.Image], rate: Fraction) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as film:
        stream = film.add_stream("h264", rate=rate, options={"preset": "superfast"})
        for number, image in enumerate(images):
            if number == 0:
                stream.codec_context.width, stream.codec_context.height = image.size
            film.mux(stream.encode(av.VideoFrame.from_image(image)))
        film.mux(stream.encode())


def write_backdrop(path: Path, frames: int = 100) -> None:
    """A clip for the walker's video tests, in which a camera looks to and fro in Freedoom's first level."""
    with closing(unreal.Doom("freedoom1")) as doom:
        doom.game.set_config({
            "screen_resolution": vizdoom.RES_320X240, "available_buttons": [vizdoom.TURN_LEFT_RIGHT_DELTA],
            "render_hud": False, "render_weapon": False, "render_crosshair": False, "render_messages": False,
        })  # fmt: skip
        doom.reset(seed=0)

        def turn(frame: int) -> Image.Image:
            doom.game.make_action([math.cos(2 * math.pi * frame / frames)])  # in degrees
            return Image.fromarray(screen(doom)).point(lambda level: 255 * (level / 255) ** 0.6)  # brighter

        write_film(path, map(turn, range(frames)), Fraction(20))


def screen(doom: Any) -> np.ndarray:
    return doom.game.get_state().screen_buffer


def walker_scene(agent: mssa.Agent, args: mssa.Args, mode: str, steps: int) -> Iterator[Image.Image]:
    """Plain MSSA, which is the teacher of a --robust run, beside its student. Both start from the same pose."""
    large = replace(args, render_size=SIDE)
    with closing(mssa.TestEnv(args, mode)) as env, closing(mssa.TestEnv(large, mode)) as viewer:

        def panels(name: str, policy: mssa.Policy) -> Iterator[Panel]:
            viewer.reset(0)  # the same colours and the same clip
            for stack, score in islice(watch(env, policy), steps):
                viewer.physics.set_state(env.physics.get_state())
                viewer.physics.forward()
                picture, seen = (newest_frames(x[None])[0].numpy() for x in (viewer.render(), stack))
                yield Panel(f"{name}: score {score:.0f}", picture, seen)

        plain = list(panels("plain MSSA", partial(mssa.Agent.act, agent)))
        for pair in zip(plain, panels("with --robust", agent.act), strict=True):
            yield compose(f"{mode}: {SCENES[mode]}", pair)


def for_gif(images: list[Image.Image]) -> list[Image.Image]:
    """Smaller, and with one palette, so that a GIF need not store again what stands still."""
    small = [image.resize((image.width * 2 // 3, image.height * 2 // 3), Image.Resampling.BOX) for image in images]
    palette = small[0].quantize(96, Image.Quantize.MAXCOVERAGE, kmeans=1000)
    return [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in small]


def film_walker(out: Path, seconds: float) -> None:
    """One scene for each test environment, and a short loop of the ends of three of them."""
    agent = mssa.load_agent(mssa.load_checkpoint(AGENTS / "walker"))
    args = replace(agent.args, video_dir=str(out / "backdrop.mp4"))
    rate = Fraction(40, mssa.action_repeat(args))  # real time: the walker's simulator takes 40 steps a second
    loop: list[Image.Image] = []

    def scenes() -> Iterator[Image.Image]:
        for mode in SCENES:
            yield from (images := list(walker_scene(agent, args, mode, math.ceil(seconds * rate))))
            if mode in ("train", "color_hard", "video"):
                loop.extend(for_gif(images[-LOOP_FRAMES:]))

    write_film(out / "walker.mp4", scenes(), rate)
    delay = 10 * round(100 / rate)  # in milliseconds; a GIF counts hundredths of a second
    loop[0].save(out / "walker.gif", save_all=True, append_images=loop[1:], duration=delay, loop=0)


def doom_scene(agent: unreal.Agent, count: int) -> Iterator[Image.Image]:
    """The agent plays. A larger game with the same seed then repeats its actions, beside its pixel-control map."""
    args = agent.args
    with closing(unreal.make_env(args.env)) as env, closing(unreal.make_env(args.env)) as viewer:
        steps = unreal.Actor([env], args.hidden_size, seed=[args.seed]).unroll(agent, count)
        q, score = expected_change(agent, steps), 0.0
        maps = colormaps["viridis"]((q / q.quantile(0.995)).numpy(), bytes=True)[..., :3]  # one scale for the film
        viewer.game.set_screen_resolution(vizdoom.RES_512X384)
        viewer.reset(seed=env.game.get_seed())
        for seen, action, cells in zip(steps.frame[:-1, 0].numpy(), steps.action[1:, 0].tolist(), maps, strict=True):
            game = Panel(f"UNREAL: score {score:.0f}", screen(viewer), seen)
            heat = np.array(Image.fromarray(cells).resize((512, 384), Image.Resampling.NEAREST))
            yield compose(args.env, [game, Panel("pixel control: bright where it expects change", heat)])
            outcome = viewer.step(action)
            score += outcome.score
            if outcome.terminated or outcome.truncated:
                return


def film_doom(out: Path, seconds: float) -> None:
    agent = unreal.load_agent(unreal.load_checkpoint(AGENTS / "doom"))
    rate = Fraction(2 * 35, unreal.REPEAT)  # twice the speed of the game, which takes 35 steps a second
    write_film(out / "doom.mp4", doom_scene(agent, math.ceil(seconds * rate)), rate)


def main(out: Path = Path("runs/demo"), walker_seconds: float = 5, doom_seconds: float = 15) -> None:
    """Films of the shipped agents at play.

    Args:
        out: where to write the films
        walker_seconds: the length of each of the walker's five scenes; a whole episode takes 25
        doom_seconds: the length of the film of Doom; a whole episode takes 30
    """
    for name, seconds in {"walker_seconds": walker_seconds, "doom_seconds": doom_seconds}.items():
        mssa.check(0 < seconds <= 30, f"{mssa.flag(name, seconds)}: it should be above 0, and at most 30")
    write_backdrop((out := out.expanduser()) / "backdrop.mp4")
    print("Filming the walker in five test environments...", flush=True)
    film_walker(out, walker_seconds)
    print(f"Wrote {out / 'walker.mp4'} and {out / 'walker.gif'}\nFilming Doom...", flush=True)
    film_doom(out, doom_seconds)
    print(f"Wrote {out / 'doom.mp4'}")


if __name__ == "__main__":
    tyro.cli(main)
