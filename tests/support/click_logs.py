"""Generated search logs."""

import csv
import random

from queuepretrain.generated.scenes import random_scenes

HEADER = ["search_id", "query", "query_image", "image", "clicked"]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_log(scenes, path, words):
    """Shoppers want a background. With `words`, they type only where the shape is."""
    things, chance, rows = random_scenes(200, 0, (32, 32), most_things=1), random.Random(0), [HEADER]
    for search in range(300):
        wanted, *shown = chance.sample(range(200), 9)
        asked = [things[wanted].things[0].place, ""] if words else ["", scenes / f"train/{wanted:05}.png"]
        rows += [
            [search, *asked, scenes / f"train/{n:05}.png", things[n].background == things[wanted].background]
            for n in shown
        ]
    return write_csv(path, rows)
