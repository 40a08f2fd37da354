"""Reading a user's dataset, and turning its rows into tokenized examples.

`load` gives the rows, `formats` finds the prompt and answer in each, and `render` writes and tokenizes those.
`source` runs the three in turn, and keeps an `account` of what was read.
"""
