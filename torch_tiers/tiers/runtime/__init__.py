"""Carries a plan out: holds chunks, moves them between tiers, and keeps the budget.

Each layer uses only those below it:

    store                       All that is under one budget. The rest of the package talks to it.
    tier_governors, governor    One for each tier in memory: decides how much weights may take.
    mover                       Asks the policy where each chunk belongs, and takes it there.
    gpu_handle, handle          One weight's chunks.
    usage, excess, meter        What the model has used of a tier, and the warning if too much.
    disk_copy, gpu_copy_queue, read_schedule, read_queue, ledger, peak_sampler

A store lives as long as any of its handles, and holds them weakly, so dropping a model frees its
memory and files at once. A handle knows its store only as a `handle.Owner`.
"""
