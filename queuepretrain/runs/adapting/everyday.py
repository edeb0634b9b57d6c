"""Texts about everyday things, which stand for what a model knows beyond a user's data."""

import random

PEOPLE = """man woman child baby teenager grandmother family couple crowd worker farmer doctor soldier musician
athlete chef student tourist dancer bride"""
ANIMALS = """dog cat horse cow sheep bird duck owl fish shark whale frog snake bee butterfly spider lion bear elephant
monkey rabbit deer squirrel penguin"""
ACTIONS = """sitting standing walking running jumping sleeping eating drinking swimming climbing flying playing
laughing crying talking reading working cooking singing waiting fighting falling hiding resting"""
THINGS = """car bus truck train bicycle motorcycle boat airplane tractor rocket chair table sofa bed lamp mirror shelf
carpet door window stairs fence bridge tower church castle house tent statue fountain phone laptop camera television
keyboard clock robot engine hammer knife ladder rope wheel pipe battery book newspaper letter map poster sign flag
painting ticket coin guitar piano drum ball kite doll balloon skateboard surfboard helmet umbrella coat dress shoe hat
necklace suitcase basket box bottle cup plate pan bread cake pizza soup salad cheese egg steak rice apple banana lemon
tomato carrot coffee wine tree flower leaf mushroom cactus rock shell cloud moon fire candle smoke wave bone pill"""
QUALITIES = """red orange yellow green blue purple pink brown black white grey golden striped spotted shiny rusty
wooden plastic metal glass leather woollen tiny huge tall round flat old new broken dirty wet frozen empty cheap
luxurious cosy elegant funny scary modern antique handmade"""
PLACES = """street park forest field desert beach river lake mountain cave garden farm village city market shop
kitchen bedroom bathroom office classroom hospital factory garage restaurant museum stadium gym airport harbour party
wedding concert parade snow rain fog sunset dark sky"""
MEDIA = "photo close-up drawing cartoon diagram screenshot logo x-ray"
PATTERNS = (
    "{thing}",
    "{quality} {thing}",
    "a {medium} of a {being}",
    "a {medium} of a {quality} {thing}",
    "a {being} {action} in the {place}",
    "two {being}s {action} near a {thing}",
    "a {being} with a {quality} {thing}",
    "a {quality} {thing} and a {other} in the {place}",
    "A {being} is {action} by the {quality} {thing} in a {place}.",
)


def everyday_texts(count: int) -> list[str]:
    """Always the same ones, so their features are cached once for each model."""
    draw = random.Random(0)
    lists = {"being": f"{PEOPLE} {ANIMALS}", "action": ACTIONS, "thing": THINGS, "other": THINGS}
    lists |= {"quality": QUALITIES, "place": PLACES, "medium": MEDIA}
    texts: dict[str, None] = {}
    while len(texts) < count:
        words = {slot: draw.choice(listed.split()) for slot, listed in lists.items()}
        texts[draw.choice(PATTERNS).format(**words)] = None
    return list(texts)
