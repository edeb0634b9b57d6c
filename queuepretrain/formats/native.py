"""Our own model folder, alone or inside its run."""

import shutil
from pathlib import Path

from queuepretrain.config.schema import Options
from queuepretrain.formats.format import Format, ModelParts, refuse_options
from queuepretrain.formats.probes import compare
from queuepretrain.models.folder import DESCRIPTION, ModelFolder
from queuepretrain.models.towers.image import ImageTower


class NativeFormat(Format):
    def recognises(self, folder: Path) -> bool:
        return (folder / DESCRIPTION).is_file() or (folder / "run.json").is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        refuse_options(folder, options)
        stored = ModelFolder(folder)
        tower = ImageTower.from_description(stored.description.image.changed(frames=1, queries=0))
        tower.backbone.load_state_dict(stored.weights("image.backbone."))
        return tower

    def write(self, model: ModelParts, folder: Path) -> float:
        for path in model.folder.path.iterdir():
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
        theirs, ours = ModelFolder(folder).weights(), model.folder.weights()
        return max(compare(name, theirs[name].float(), ours[name].float()) for name in ours)
