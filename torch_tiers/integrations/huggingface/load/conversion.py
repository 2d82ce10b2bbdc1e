"""Converting the weights of a load, a tile at a time, into the cache."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path

from torch_tiers._base.progress import progress_bar
from torch_tiers.integrations.huggingface.load import cache_entries
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan
from torch_tiers.integrations.huggingface.load.request import LoadRequest


def convert_to_cache(
    request: LoadRequest, plan: LoadPlan, calibrated: Container[str]
) -> cache_entries.Cached | None:
    """The weights that are rounded plainly, from an earlier load if there was one.

    None where the plan has no such file: the weights are in a folder of ours already, or the cap
    on the disk has them converted as they are placed.
    """
    if not plan.split.needs.stored_bytes:
        return None
    choice, source = plan.choice, request.source
    contents = choice.file_contents(source.name, without=calibrated)

    def write(path: Path) -> None:
        title = f"Converting to {choice.format or 'tiers'}"
        with progress_bar(title, contents.data_bytes, request.options.progress) as advance:
            contents.write(path, advance)

    layouts = {name: layout for name, layout in choice.layouts.items() if name in contents.tensors}
    # Two calibrated mixes may leave the same weights over, and each is remembered by its own entry.
    step = {"step": choice.step} if len(layouts) < len(choice.layouts) else {}
    entry = cache_entries.entry_for(source, request.budget.folder, layouts, **step)
    return cache_entries.fetch(entry, contents.file_bytes(), write)
