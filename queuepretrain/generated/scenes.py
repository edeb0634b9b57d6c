"""Generated scenes of coloured shapes, with captions, boxes and masks: the data of the demo and the tests."""

import csv
import random
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw

from queuepretrain.extras import require

COLOURS = {
    "red": (220, 40, 40), "green": (40, 170, 60), "blue": (50, 90, 230), "yellow": (240, 220, 40),
    "purple": (150, 60, 190), "orange": (250, 140, 20), "cyan": (60, 220, 220), "pink": (255, 160, 200),
}  # fmt: skip
BACKGROUNDS = {"white": (245, 245, 245), "grey": (128, 128, 128), "black": (20, 20, 20)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}


@dataclass(frozen=True)
class Thing:
    shape: str
    colour: str
    place: str
    box: tuple[int, int, int, int]  # left, top, right, bottom; the last two are just outside

    def draw(self, canvas: ImageDraw.ImageDraw, fill: int | tuple[int, int, int]) -> None:
        left, top, right, bottom = self.box[0], self.box[1], self.box[2] - 1, self.box[3] - 1
        match self.shape:
            case "circle":
                canvas.ellipse((left, top, right, bottom), fill)
            case "square":
                canvas.rectangle((left, top, right, bottom), fill)
            case "triangle":
                canvas.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int]  # width, height
    background: str
    things: tuple[Thing, ...]

    @property
    def caption(self) -> str:
        parts = [f"a {thing.colour} {thing.shape} at the {thing.place}" for thing in self.things]
        return f"{' and '.join(parts)} on {self.background}"

    def image(self) -> Image.Image:
        image = Image.new("RGB", self.size, BACKGROUNDS[self.background])
        for thing in self.things:
            thing.draw(ImageDraw.Draw(image), COLOURS[thing.colour])
        return image

    def mask(self) -> Image.Image:
        """0 is the background, and a shape is 1 + its index in SHAPES."""
        mask = Image.new("L", self.size)
        for thing in self.things:
            thing.draw(ImageDraw.Draw(mask), 1 + SHAPES.index(thing.shape))
        return mask


def random_scenes(count: int, seed: int, size: tuple[int, int] = (64, 64), most_things: int = 2) -> list[Scene]:
    chance = random.Random(seed)
    cell_width, cell_height = size[0] // 2, size[1] // 2

    def thing(place: str) -> Thing:
        side = round(min(cell_width, cell_height) * chance.uniform(0.7, 0.95))
        left = PLACES[place][0] * cell_width + chance.randint(0, cell_width - side)
        top = PLACES[place][1] * cell_height + chance.randint(0, cell_height - side)
        return Thing(chance.choice(SHAPES), chance.choice(list(COLOURS)), place, (left, top, left + side, top + side))

    def scene() -> Scene:
        places = chance.sample(list(PLACES), chance.randint(1, most_things))
        return Scene(size, chance.choice(list(BACKGROUNDS)), tuple(map(thing, places)))

    return [scene() for _ in range(count)]


def moving_frames(scene: Scene, direction: str, count: int = 8) -> list[Image.Image]:
    """The first thing slides across. Opposite directions have the same frames, so one frame cannot tell them apart."""
    thing, chance = scene.things[0], random.Random(repr(scene))
    side, frames = thing.box[2] - thing.box[0], []
    middle = [(length - side) * chance.uniform(0.3, 0.7) for length in scene.size]
    for frame in range(count):
        travel = 0.6 * (frame / (count - 1) - 0.5) * (min(scene.size) - side)
        left, top = (round(place + travel * way) for place, way in zip(middle, DIRECTIONS[direction], strict=True))
        frames.append(replace(scene, things=(replace(thing, box=(left, top, left + side, top + side)),)).image())
    return frames


def write_clip(path: Path, frames: list[Image.Image]) -> Path:
    """A .gif, a .mp4 or a .webm; with no suffix, a folder of frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.suffix:
        path.mkdir()
        for number, frame in enumerate(frames):
            frame.save(path / f"frame_{number}.png")
    elif path.suffix == ".gif":
        frames[0].save(path, save_all=True, append_images=frames[1:])
    else:
        av = require("av", "video")
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264" if path.suffix == ".mp4" else "libvpx", 8, {"g": "5", "crf": "10"})
            codec = stream.codec_context
            (codec.width, codec.height), codec.thread_count = frames[0].size, 1
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_image(frame).reformat(format="yuv420p", threads=1)))
            container.mux(stream.encode())
    return path


def write_captioned(table: Path, scenes: list[Scene]) -> Path:
    """An `image,caption` table, with the images in a folder of the table's name."""
    (table.parent / table.stem).mkdir(parents=True, exist_ok=True)
    names = [f"{table.stem}/{index:05}.png" for index in range(len(scenes))]
    for name, scene in zip(names, scenes, strict=True):
        scene.image().save(table.parent / name, compress_level=1)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption"), *zip(names, (s.caption for s in scenes), strict=True)])
    return table
