"""The listings of the parts that a request asks for, and the record of what they leave out."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from queuepretrain.config.data import IMAGE_SUFFIXES
from queuepretrain.data.annotations.class_names import joined_classes
from queuepretrain.data.annotations.layouts.base import NoAnnotationsError, Parts, Reading, enclosing, files_in
from queuepretrain.data.annotations.layouts.choice import other_parts, recognise
from queuepretrain.data.annotations.layouts.lists import root_of_list
from queuepretrain.data.annotations.layouts.yolo import NAME_LISTS
from queuepretrain.data.annotations.layouts.yolo_labels import IMAGE_FOLDERS
from queuepretrain.data.annotations.layouts.yolo_yaml import yamls_in
from queuepretrain.data.annotations.legends import FORMS
from queuepretrain.data.annotations.marks import Listing
from queuepretrain.data.annotations.sets import Request
from queuepretrain.data.layout.parts import (
    SPLIT_TITLES,
    NoTrainingPartError,
    Split,
    mixed_parts,
    training_part,
    validation_part,
)
from queuepretrain.data.layout.walk import count_unread, walk, with_suffix
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

HELD_BACK: tuple[Split, ...] = ("val", "test")
ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".parquet", ".names", ".data")


def read_listings(request: Request, masks: bool, tags: bool = False, fields: bool = False) -> list[Listing]:
    data, skips = request.data, request.skips
    reading = Reading(request.config, skips, masks, request.space.classes, tags, fields)
    found = recognise(data, reading)
    skips.found(found.layout)
    parts = found.parts
    if request.wanted == "whole":
        return [_whole(parts, skips)]
    if request.wanted == "score":
        scored = validation_part(parts) or parts.get(None) or parts["train"]
        return [scored(skips)]
    if found.is_piece and isinstance(data, Path):
        if len(parts) == 1:  # it was named, so it is trained on whatever it is called
            parts = {None: next(iter(parts.values()))}
        if request.wanted == "train and val":
            parts = other_parts(data, found, reading) | parts
    listings, every_file = _for_training(parts, request)
    if isinstance(data, Path) and data.is_dir() and not found.is_piece:
        _count_unused(data, every_file, skips)
    return listings


def _for_training(parts: Parts, request: Request) -> tuple[list[Listing], set[ImageFile]]:
    """Also gives the images and masks of every part."""
    skips, read_train = request.skips, training_part(parts)
    if read_train is None:
        held = " and ".join(SPLIT_TITLES[split] for split in parts if split)
        advice = "To train on that, name its file or folder"
        raise NoTrainingPartError(f"{request.data} has no training part, only {held}. {advice}")
    train, val = read_train(skips), None
    every_file, held_back = _files_of(train), set[ImageFile]()
    for split in HELD_BACK:
        if split not in parts:
            continue
        title, is_wanted = SPLIT_TITLES[split], val is None and request.wanted == "train and val"
        try:
            listing = parts[split](skips if is_wanted else Skips(quiet=True))
        except UserError as error:
            if is_wanted and not isinstance(error, NoAnnotationsError):
                raise
            skips.note(f"left out the {title} part: {error}")
            continue
        images = {entry.image for entry in listing.images}
        every_file |= _files_of(listing)
        if all(entry.image in images for entry in train.images):
            if "train" not in parts:
                advice = "To train on that, name its list"
                raise NoTrainingPartError(f"{request.data} has no training part, only {title}. {advice}")
            skips.note(f"the set's {title} part is its training part again, and is not used")
            continue
        held_back |= images
        if is_wanted and images:
            val = listing
            if split == "test":
                skips.note("the set has no validation part, so its test part serves as one")
        else:
            skips.leave_out(f"images of the {title} part", len(images))
    kept = [entry for entry in train.images if entry.image not in held_back]
    if "train" in parts:
        skips.leave_out("training images that are also in the validation or test part", len(train.images) - len(kept))
    if not kept:
        raise UserError(f"{request.data} has no training image")
    if "train" not in parts and (remark := mixed_parts(entry.image for entry in kept)):
        skips.note(f"{remark}. To keep them apart, name them as data.train and data.val")
    return [train._replace(images=kept), *([val] if val else [])], every_file


def _whole(parts: Parts, skips: Skips) -> Listing:
    if len(parts) == 1:
        return next(iter(parts.values()))(skips)
    listings = []
    for read in parts.values():
        with suppress(NoAnnotationsError):
            listings.append(read(skips))
    if not listings:
        raise NoAnnotationsError("no part of the set has annotations")
    entries = {entry.image: entry for listing in listings for entry in listing.images}
    if len(listings[-1].images) == len(entries):  # those in no part come last, and may be all
        return listings[-1]
    classes = joined_classes([listing.classes for listing in listings])
    ordered = [entries[image] for image in sorted(entries, key=lambda image: Path(str(image)))]
    return Listing(ordered, classes or None, listings[0].legend)


def files_behind(listings: Sequence[Listing], data: Path, encoding: str) -> set[Path]:
    """Their images, masks and label files, and the files that may name the classes of the set `data`."""
    named = {file for listing in listings for entry in listing.images for file in (entry.image, entry.mask, entry.file)}
    files = {Path(file) for file in named if isinstance(file, str) and os.path.isfile(file)}
    for outer in enclosing(data if data.is_dir() else root_of_list(data), IMAGE_FOLDERS):
        files |= {yaml.file for yaml in yamls_in(outer, encoding, is_in_the_set=False)}
        files |= {file for file in files_in(outer) if file.name.lower().endswith((*NAME_LISTS, *FORMS))}
    return files


def _files_of(listing: Listing) -> set[ImageFile]:
    return {entry.image for entry in listing.images} | {entry.mask for entry in listing.images if entry.mask}


def _count_unused(folder: Path, used: set[ImageFile], skips: Skips) -> None:
    unused = [file for file in walk(folder, skips) if file not in used]
    images = with_suffix(unused, IMAGE_SUFFIXES)
    skips.leave_out("images with no annotation, or in no part", len(images))
    count_unread(unused, {*images, *with_suffix(unused, ANNOTATION_SUFFIXES)}, skips)
