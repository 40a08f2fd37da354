"""The guard for ms-swift: `--external_plugins THIS_FILE --callbacks packing_guard`. Running it prints its path.

ms-swift loads it by path, outside our package, so its imports are absolute.
"""

if __name__ == "__main__":
    print(__file__)
else:
    from swift.callbacks import callbacks_map

    from probes.training.guard import PackingGuard

    callbacks_map["packing_guard"] = lambda args, trainer: PackingGuard()
    callbacks_map["packing_guard_warn"] = lambda args, trainer: PackingGuard(warn=True)
    callbacks_map["packing_guard_strict"] = lambda args, trainer: PackingGuard(strict=True)
    callbacks_map["packing_guard_repair"] = lambda args, trainer: PackingGuard(repair=True)
