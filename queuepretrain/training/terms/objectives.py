"""Each objective's terms."""

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.objectives.pair_loss import AnyPairLoss
from queuepretrain.training.terms.caption import CaptionTerm
from queuepretrain.training.terms.clicks import ClickTerm
from queuepretrain.training.terms.contrastive import ContrastiveTerm
from queuepretrain.training.terms.teacher import TeacherTerm
from queuepretrain.training.terms.term import Term


def terms_of(config: PretrainConfig, loss: AnyPairLoss) -> dict[str, Term]:
    return _own_terms(config, loss) | ({"teacher": TeacherTerm(config)} if config.teacher.model else {})


def _own_terms(config: PretrainConfig, loss: AnyPairLoss) -> dict[str, Term]:
    match config.objective:
        case "contrastive" | "adapt":
            return {"contrastive": ContrastiveTerm(loss)}
        case "coca":
            contrastive = ContrastiveTerm(loss, config.caption.contrastive_weight)
            return {"caption": CaptionTerm(config), "contrastive": contrastive}
        case "clicks":
            return {"contrastive": ContrastiveTerm(loss), "clicks": ClickTerm(config)}
