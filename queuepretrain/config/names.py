"""The fine-tuning tasks' names. It imports nothing heavy, so that `--help` stays instant."""

from typing import Literal

TaskName = Literal["classification", "multilabel", "detection", "segmentation", "vqa"]
