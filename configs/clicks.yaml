# deit_roberta on a search log, or on the output of `data clicks`.
preset: deit_roberta
objective: clicks
