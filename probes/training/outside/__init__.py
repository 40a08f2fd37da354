"""Judging a step from outside: change the examples before the packer, run the user's own step, and watch the model.

The user's code builds every mask, label and shard, so nothing here reads a batch. Start at `judge.py`.
"""
