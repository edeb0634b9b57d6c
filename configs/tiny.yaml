# Small pretrained towers that fine-tune in minutes on a CPU.
embed_dim: 256
image:
  model: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  size: 112
text:
  model: sentence-transformers/all-distilroberta-v1
train:
  batch_size: 32
  epochs: 1
  lr: 1e-4
