preset: micro
embed_dim: 4
image: {size: 16, options: {depth: 1, embed_dim: 8, num_heads: 2, patch_size: 8}}
queue: {size: 8}
data: {holdout: 0}
train: {batch_size: 4, steps: 4, precision: fp32, accelerator: cpu}
