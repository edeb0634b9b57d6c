"""The queue loss in a plain PyTorch loop, on made-up features: python examples/own_loop.py"""

import torch
from torch.nn.functional import normalize

import queuepretrain as qp

torch.manual_seed(0)
images = torch.randn(2000, 32)
texts = images @ torch.randn(32, 48) + torch.randn(2000, 48)

image_tower, text_tower = torch.nn.Linear(32, 16), torch.nn.Linear(48, 16)
criterion = qp.QueueInfoNCE(dim=16, queue_size=512)
optimizer = torch.optim.AdamW([*image_tower.parameters(), *text_tower.parameters()], lr=1e-2)

for _ in range(200):
    rows = torch.randperm(2000)[:16]
    ids = torch.stack([rows, rows], dim=1)  # each row's image id and text id, so that it is never its own negative
    loss = criterion(normalize(image_tower(images[rows])), normalize(text_tower(texts[rows])), ids)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

best = (normalize(image_tower(images)) @ normalize(text_tower(texts)).T).argmax(1)
print(f"R@1 among 2,000 texts: {(best == torch.arange(2000)).float().mean():.2f}")
