# CoCa on micro's random towers: one text layer below, and one that reads the image.
preset: micro
objective: coca
caption:
  queries: 16
