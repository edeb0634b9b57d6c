# Adapts a published SigLIP, or the model that `init` names, to your pairs.
objective: adapt
init: google/siglip-base-patch16-224
image:
  frames: 1
loss:
  temperature: 0.03
train:
  batch_size: 32
  epochs: 1
  lr: 3e-5
  weight_decay: 0
