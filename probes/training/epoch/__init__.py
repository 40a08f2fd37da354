"""Auditing every batch of an epoch against the source, with no model.

1. `reading` finds a batch's examples and its traits: its kind (`kinds`), and any doubts (`marks`, `labels`).
2. `sweep` reads an epoch, or a sample of it, and keeps batches that show each trait. Probing those decides.
3. `counting` has a `ledger` count how often each source example came, and `accounting` says why that is not once.
4. `reach` says how far the verdict then reaches.
"""
