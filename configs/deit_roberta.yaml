# Distilled DeiT-small and a DistilRoBERTa that was tuned on sentences: the default for real work on one GPU.
embed_dim: 256
image:
  model: deit_small_distilled_patch16_224.fb_in1k
  size: 224
text:
  model: sentence-transformers/all-distilroberta-v1
train:
  batch_size: 32
  epochs: 5
  lr: 5e-5
