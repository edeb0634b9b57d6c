# Distilled DeiT-small and RoBERTa-base, both pretrained: the default for real work on one GPU.
embed_dim: 256
image:
  model: deit_small_distilled_patch16_224.fb_in1k
  size: 224
text:
  model: FacebookAI/roberta-base
train:
  batch_size: 32
  epochs: 5
  lr: 5e-5
