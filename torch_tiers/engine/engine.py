"""What the engine knows of one model from call to call."""

from __future__ import annotations

import shutil
import threading
import weakref
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers._base.notes import notes
from torch_tiers._base.units import GiB
from torch_tiers.engine.identity import Identity
from torch_tiers.engine.room import Room
from torch_tiers.engine.sampler import Sampler, biasing
from torch_tiers.engine.sampling import Sampling
from torch_tiers.errors import TiersError
from torch_tiers.fusion import call_checks
from torch_tiers.fusion.gpu_model import whole_model_of
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kv.pool import Archive, KvPool
from torch_tiers.kv.prefix_folder import PrefixFolder
from torch_tiers.storage import prompt_cache
from torch_tiers.storage.free_space import nearest_folder

if TYPE_CHECKING:
    from torch_tiers.engine.grammar.matcher import Grammar

KEY = "_tiers_engine"
_MOST_PREFIX_BYTES, _UNBUDGETED_PREFIX_BYTES = 16 * GiB, GiB
# A request has its own end, and one answer, whatever the model's generation config says.
_ONE_ANSWER = {"num_beams": 1, "num_return_sequences": 1, "guidance_scale": None}


class Engine:
    """It holds the model weakly, so that `del model` frees both. A copy of the model has none."""

    def __init__(self, model: Any) -> None:
        state = vars(model)
        self._model = weakref.ref(model, lambda _: state.pop(KEY, None))
        self._lock = threading.Lock()  # Guards `_whole`.
        self._whole: WholeModel | None = None
        self.pool: KvPool | None = None
        """Unless None, it keeps the prefixes of finished sequences."""
        self.drafting: Any = None
        """What speculation has learnt of the model."""
        self._setting = state.get(prompt_cache.KEY) or prompt_cache.PromptCache()
        self.identity = Identity(is_lasting=self._setting.folder is not None)
        fresh = {
            "runner": None,
            "reason": None,
            "passes": 0,
            "computed_tokens": 0,
            "reused_tokens": 0,
        }
        self.note: dict[str, Any] = notes(model).setdefault("engine", fresh)
        if prompt_cache.KEY in state:
            self.keep_prefixes()

    def __reduce__(self) -> Any:
        return dict, ()

    @classmethod
    def of(cls, model: Any) -> Engine:
        engine = vars(model).get(KEY)
        if not isinstance(engine, Engine) or engine.model is not model:
            engine = vars(model)[KEY] = Engine(model)
        return engine

    @staticmethod
    def in_view(view: object) -> Engine:
        """That of the model whose attributes another object shares."""
        return vars(view)[KEY]

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def end_tokens(self) -> frozenset[int]:
        return token_set(self.model.generation_config.eos_token_id)

    @property
    def logit_count(self) -> int:
        return self.model.config.get_text_config().vocab_size

    @property
    def is_mixture(self) -> bool:
        return any(map(transformers_private.is_experts, self.model.modules()))

    def keep_prefixes(self, room: Room | None = None) -> None:
        """From now on. It starts afresh if the model has come under another budget."""
        room, setting = room or Room(self.model), self._setting
        if self.pool is None or (room.store and room.plan and self.pool.space is not room.space):
            folder = PrefixFolder(setting, room.space, self.note) if setting.folder else None
            self.pool = new_pool(room, folder)

    def whole_model(self) -> WholeModel:
        """Raises `NotFusable` unless the native runner may run the model as it is now."""
        with torch.no_grad():  # As every pass is.
            call_checks.check_torch_state()
        with self._lock:
            if self._whole is None or not self._whole.still_fits(self.model):
                self._whole = None
                self._whole = whole_model_of(self.model)
            return self._whole

    def ran_on(self, runner: str, reason: NotFusable | str | None = None) -> None:
        self.note.update(runner=runner, reason=reason and str(reason))

    def sampler(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        generator: Any = None,
        *,
        grammar: Grammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Sampler:
        """With the processors that `generate` would take from these settings and the model's."""
        options = _ONE_ANSWER | sampling.generate_options()
        config = transformers_private.generation_config(self.model, None, options)
        own = sampling.penalties(len(prompt)) + ([biasing(logit_bias)] if logit_bias else [])
        sampler = self.sampler_by(config, prompt, own, generator)
        sampler.grammar = None if grammar is None else grammar.state()
        return sampler

    def sampler_by(
        self, config: Any, prompt: Sequence[int], own: Sequence[Any], generator: Any, **more: bool
    ) -> Sampler:
        ids = torch.tensor([prompt], device="cpu")
        processors = transformers_private.logits_processors(self.model, config, ids, own)
        return Sampler(processors, config.do_sample, generator, **more)


def token_set(tokens: Any) -> frozenset[int]:
    return frozenset([] if tokens is None else torch.as_tensor(tokens).flatten().tolist())


def longest_context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_prompt(model: Any, prompt: Any) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    count = len(model.get_input_embeddings().weight)
    if not ids:
        raise TiersError("The prompt is empty.")
    if not (
        isinstance(ids, Sequence)
        and all(isinstance(x, Integral) and 0 <= int(x) < count for x in ids)
    ):
        raise TiersError(f"A prompt is a list of tokens, and this model's are 0 to {count - 1}.")
    return [*map(int, ids)]


def new_pool(room: Room, archive: Archive | None = None) -> KvPool:
    """Its prefixes may take a quarter of the free disk."""
    if room.store is None or room.plan is None:
        return KvPool(room.space, _UNBUDGETED_PREFIX_BYTES, archive)
    free_bytes = shutil.disk_usage(nearest_folder(room.store.split.budget.folder)).free
    return KvPool(room.space, min(_MOST_PREFIX_BYTES, free_bytes // 4), archive)
