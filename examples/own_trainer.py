"""The Lightning modules in your own Trainer: python examples/own_trainer.py micro pairs.csv runs/mine/model"""

import sys

import pytorch_lightning as pl

import queuepretrain as qp

if __name__ == "__main__":
    preset, table, out = sys.argv[1:]
    config = qp.pretrain_config(preset, data={"train": table})
    encoder = qp.DualEncoder.from_config(config)
    data = qp.PairDataModule(config, encoder)
    module = qp.PretrainModule(data.config, encoder)
    pl.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False).fit(module, datamodule=data)
    qp.save_pretrained(out, module, data)
    print(qp.load(out).encode_texts(["a red circle"]).shape)
