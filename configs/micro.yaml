# Small random towers that train in about a minute on two CPU cores.
embed_dim: 128
image:
  model: deit_tiny_distilled_patch16_224
  pretrained: false
  size: 64
  options: {depth: 4}
text:
  model: FacebookAI/roberta-base
  pretrained: false
  options: {num_hidden_layers: 2, hidden_size: 192, num_attention_heads: 3, intermediate_size: 768}
  lr: 1.5e-4
  word_lr: 2e-2
train:
  batch_size: 32
  epochs: 4
  lr: 3.3e-4
  optimizer: muon
