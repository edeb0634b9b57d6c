"""Our own model folder, alone or inside its run."""

import shutil
from pathlib import Path

from queuepretrain.config.schema import Options
from queuepretrain.formats.format import Format, ModelParts, refuse_options
from queuepretrain.formats.pieces.probes import compare
from queuepretrain.models.folder import DESCRIPTION, WEIGHTS, ModelFolder, save_weights, stored_text
from queuepretrain.models.towers.image import ImageTower


class NativeFormat(Format):
    library = "queuepretrain"

    def recognises(self, folder: Path) -> bool:
        return (folder / DESCRIPTION).is_file() or (folder / "run.json").is_file()

    def read(self, folder: Path, options: Options) -> ImageTower:
        refuse_options(folder, options)
        stored = ModelFolder(folder)
        tower = ImageTower.from_description(stored.description.image.changed(frames=1, queries=0))
        tower.backbone.load_state_dict(stored.weights("image.backbone."))
        return tower

    def usage(self, model: ModelParts) -> str:
        return "Open this folder with `queuepretrain.load`."

    def write(self, model: ModelParts, folder: Path) -> float:
        if model.folder.is_published:
            save_weights(model.folder.weights(), folder / WEIGHTS)
            for name, text in {**model.folder.tokenizer_files(), DESCRIPTION: stored_text(model.description)}.items():
                (folder / name).write_text(text, encoding="utf-8")
        else:
            for path in filter(Path.is_file, model.folder.path.iterdir()):
                shutil.copyfile(path, folder / path.name)
        theirs, ours = ModelFolder(folder).weights(), model.folder.weights()
        return max(compare(name, theirs[name].float(), ours[name].float()) for name in ours)
