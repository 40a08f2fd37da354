"""Finding the example that each token of a step belongs to.

1. `gathering` finds the source: the examples before packing.
2. `dataset_rows` finds the examples in a dataset's row: by aligning it with the source, or else by a fallback.
3. `batch_examples` finds those rows in a batch, and has the fallbacks for a batch that is not made of them.
4. `step_examples` puts the answers for a step into one `Provenance`, and `doubts` reports what is unsure.
"""
