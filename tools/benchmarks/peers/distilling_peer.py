"""open_clip's distillation loss in our loop, since its --distill-model needs a teacher with the student's inputs.

It runs as a process: `cached` or `live`, then the words of a `pretrain` command. With `live`, the teacher encodes each
batch, as it does in open_clip.
"""

import sys

COMMAND = [sys.executable, "-m", "tools.benchmarks.peers.distilling_peer"]


def replace_teacher_term(is_live: bool) -> None:
    from open_clip.loss import DistillClipLoss

    import queuepretrain as qp
    from queuepretrain.data.pairs import taken
    from queuepretrain.training.pairs.warm_start import set_starting_weights
    from queuepretrain.training.terms import objectives
    from queuepretrain.training.terms.teacher import TeacherTerm

    class InBatchLogits(TeacherTerm):
        def learn_from(self, lessons, encoder, data):
            super().learn_from(lessons, encoder, data)
            self.pairs, self.teacher = data.splits.train, qp.load(self.settings.model, precision="auto")
            self.loss = DistillClipLoss()

        def begin(self, encoder, student):
            """The student starts as it would with no teacher."""
            untaught = self.config.model_copy(update={"teacher": type(self.settings)()})
            set_starting_weights(untaught, encoder, student)

        def additions(self, batch):
            if not is_live:
                return super().additions(batch)
            images, texts = batch["ids"].numpy().T
            return {
                "teacher_images": self.teacher.encode_images(taken(self.pairs.images, images)),
                "teacher_texts": self.teacher.encode_texts(taken(self.pairs.texts, texts)),
            }

        def forward(self, encoder, features, batch):
            student = features.image, features.text, 1 / self.config.loss.temperature
            teacher = batch["teacher_images"], batch["teacher_texts"], 1 / self.teacher.temperature
            loss = self.loss(*student, *teacher, output_dict=True)["distill_loss"]
            return {"teacher": self.settings.weight * loss}, {"teacher_loss": loss}

    objectives.TeacherTerm = InBatchLogits


if __name__ == "__main__":
    from queuepretrain.cli.main import main

    replace_teacher_term(is_live=sys.argv[1] == "live")
    sys.exit(main(sys.argv[2:]))
