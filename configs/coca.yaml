# CoCa on distilled DeiT-small and RoBERTa-base, whose upper six layers read the image.
preset: deit_roberta
objective: coca
text:
  model: FacebookAI/roberta-base
caption:
  lr: 5e-4
