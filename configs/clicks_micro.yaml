# micro on a search log, or on the output of `data clicks`.
preset: micro
objective: clicks
