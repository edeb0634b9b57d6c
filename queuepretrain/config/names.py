"""The names of the devices and the fine-tuning tasks. It imports nothing heavy, so that `--help` stays instant."""

from typing import Literal

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
TaskName = Literal["classification", "multilabel", "detection", "segmentation", "vqa"]
