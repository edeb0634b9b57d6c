# The public names. Editors and mypy read this file, and __init__.py loads each name from it on first use.
from .commands.data.check import check_data as check_data
from .commands.data.clicks import count_clicks as count_clicks
from .commands.data.pack import pack_data as pack_data
from .commands.demo import demo as demo
from .commands.embed import embed as embed
from .commands.evaluate import evaluate as evaluate
from .commands.export import export as export
from .commands.finetune import compare_inits as compare_inits
from .commands.finetune import finetune as finetune
from .commands.finetune import finetune_config as finetune_config
from .commands.load import load as load
from .commands.predict import predict as predict
from .commands.pretrain import pretrain as pretrain
from .commands.pretrain import pretrain_config as pretrain_config
from .commands.search import open_index as open_index
from .commands.search import search as search
from .commands.submit import submit as submit
from .commands.sweep import sweep as sweep
from .errors import TrainingDivergedError as TrainingDivergedError
from .errors import UserError as UserError
from .inference.loaded import LoadedModel as LoadedModel
from .inference.search.index import SearchIndex as SearchIndex
from .models.dual_encoder import DualEncoder as DualEncoder
from .objectives.captioning import caption_loss as caption_loss
from .objectives.clicks import click_distance as click_distance
from .objectives.infonce import QueueInfoNCE as QueueInfoNCE
from .objectives.pair_loss import PairLoss as PairLoss
from .objectives.queue import FeatureQueue as FeatureQueue
from .runs.pretraining import save_pretrained as save_pretrained
from .server.serve import serve as serve
from .training.finetuning import FinetuneModule as FinetuneModule
from .training.pairs.collate import PairCollator as PairCollator
from .training.pairs.data import PairDataModule as PairDataModule
from .training.pairs.module import PretrainModule as PretrainModule
from .training.run import Run as Run

__version__: str
