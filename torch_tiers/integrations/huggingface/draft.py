"""A draft model's share of the budget, and the checks that come before any weights load."""

from __future__ import annotations

import dataclasses
import filecmp

from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError, option
from torch_tiers.integrations.huggingface.source.tokenizer import NoTokenizer
from torch_tiers.integrations.huggingface.traits import Traits
from torch_tiers.loading import corpus
from torch_tiers.loading.load_plan import PROCESS_OVERHEAD_BYTES
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.source import LoadSource
from torch_tiers.memory.heap import trim_heap
from torch_tiers.storage.prompt_cache import PromptCache
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan

# Others, such as `revision` and `trust_remote_code`, were said of the main model.
_SHARED_OPTIONS = "token", "cache_dir", "local_files_only"


@dataclasses.dataclass(frozen=True)
class DraftShare:
    """The draft is resident on the CPU, under a budget of its own that bounds its prefixes too."""

    source: LoadSource
    whole: Budget
    """The user's, for both models."""
    ram_bytes: int
    file_bytes: int
    """The disk space that its converted weights take."""

    @classmethod
    def of(cls, draft: LoadSource, main: LoadSource) -> DraftShare:
        """`draft` was opened with `options_for_draft` and `budget_for_draft`."""
        outline, whole = draft.outline(), main.budget
        if not corpus.is_causal(outline):
            raise TiersError(
                f"{option('draft=')} takes a model that continues a text, "
                f"not {type(outline).__name__}."
            )
        split = draft.foresee(outline)[0].split
        needs = split.needs
        held_bytes = sum(split.totals.values()) + needs.kv_bytes
        held_bytes += max(held_bytes // 16, 8 * MiB)  # The margin that a budget keeps free.
        # The least budget has part of the cache already. Its room for a prompt is for the module's
        # own forward: the native runner needs less, and weights give way to any other.
        spared_bytes = needs.cache.least_bytes + needs.lent_activation_bytes * 2 // 3
        spared_bytes *= whole.disk_bytes is None  # They would have nowhere to go.
        own_bytes = split.least_ram_bytes + max(held_bytes - spared_bytes, min(held_bytes, 8 * MiB))
        # Threads and code are in both budgets, and in the process once.
        ram_bytes = own_bytes - PROCESS_OVERHEAD_BYTES
        file_bytes, disk_bytes = split.needs.stored_bytes, None
        if whole.disk_bytes is not None:
            # The main model needs its files. The draft can be converted straight into RAM.
            rest = dataclasses.replace(main, budget=_less(whole, ram_bytes, 0))
            needed_bytes = rest.foresee(rest.outline())[0].split.file_bytes
            wanted_bytes = file_bytes + split.needs.kv_bytes * main.options.batch
            disk_bytes = min(wanted_bytes, max(whole.disk_bytes - needed_bytes, 0) // 2)
            file_bytes *= file_bytes <= disk_bytes
        budget = dataclasses.replace(
            draft.budget,
            ram_bytes=own_bytes,
            disk_bytes=disk_bytes,
            spelled=whole.spelled,
            ram_is_free=False,
            other_ram_bytes=max(whole.ram_bytes - own_bytes, 0),
        )
        return cls(dataclasses.replace(draft, budget=budget), whole, ram_bytes, file_bytes)

    @property
    def rest(self) -> Budget:
        """The main model's."""
        return _less(self.whole, self.ram_bytes, self.source.budget.disk_bytes or 0)

    def added_to(self, plan: Plan) -> Plan:
        """The main model's plan, with budgets and needs that are those of both."""
        whole = self.whole
        return dataclasses.replace(
            plan,
            draft_bytes=self.ram_bytes,
            file_bytes=plan.file_bytes + self.file_bytes,
            least_ram_bytes=plan.least_ram_bytes + self.ram_bytes,
            ram_budget_bytes=whole.ram_bytes,
            disk_budget_bytes=whole.disk_bytes or plan.disk_budget_bytes,
            times_budget=plan.original_bytes / max(whole.ram_bytes + whole.gpu_bytes, 1),
        )


def options_for_draft(main: LoadOptions) -> LoadOptions:
    """RAM is set aside for one sequence's cache. Those of a batch may spill."""
    hf_options = {name: value for name, value in main.hf_options.items() if name in _SHARED_OPTIONS}
    return LoadOptions(
        "q4",
        context=main.context,
        prompt_cache=main.prompt_cache and PromptCache(),
        optimize=main.optimize,
        speculate=False,
        progress=main.progress,
        hf_options=hf_options | {"dtype": main.asked_dtype},
    )


def budget_for_draft(whole: Budget) -> Budget:
    """One to measure its needs in."""
    return BudgetOptions(gpu=0, offload_folder=whole.folder).resolve()


def check_vocabulary(main: Traits, draft: Traits) -> None:
    """Either model may pad its table with further rows, or rename an added token."""
    if _have_one_tokenizer_file(main, draft):
        return
    try:
        is_same = _vocabulary(main) == _vocabulary(draft)
    except NoTokenizer:
        is_same = _table_rows(main) == _table_rows(draft)
    trim_heap()
    if not is_same:
        assert draft.source is not None
        raise TiersError(
            f"{draft.source.name} has another vocabulary. Pick a draft of the same family."
        )


def _have_one_tokenizer_file(*both: Traits) -> bool:
    """This spares loading two tokenizers, each of which can take 300 MB."""
    first, second = (
        None
        if each.source is None or each.source.gguf is not None or each.has_own_tokenizer
        else each.source.file("tokenizer.json")
        for each in both
    )
    return first is not None and second is not None and filecmp.cmp(first, second, shallow=False)


def _vocabulary(traits: Traits) -> tuple[int, list[str]]:
    """The count of tokens, and a sample of them. Added ones are at the ends, which it avoids."""
    tokenizer = traits.tokenizer()
    count = len(tokenizer)
    return count, tokenizer.convert_ids_to_tokens([count * n // 16 for n in range(4, 12)])


def _table_rows(traits: Traits) -> int | None:
    assert traits.source is not None
    return getattr(traits.source.config.get_text_config(), "vocab_size", None)


def _less(whole: Budget, ram_bytes: int, disk_bytes: int) -> Budget:
    return dataclasses.replace(
        whole,
        ram_bytes=max(whole.ram_bytes - ram_bytes, 1),
        disk_bytes=whole.disk_bytes and whole.disk_bytes - disk_bytes,
        other_ram_bytes=ram_bytes,
    )
