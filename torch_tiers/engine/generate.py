"""transformers' `generate` on the engine. It still prepares the inputs, processors and criteria."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from torch_tiers._base import transformers_private
from torch_tiers._base.code_reach import foreign_in
from torch_tiers._base.mixins import view_with
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.generate_call import GenerateCall, holds_tokens, why_plain
from torch_tiers.engine.gpu_sampler import sampler_on
from torch_tiers.engine.sampler import is_stock
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.speculation.speculation import Speculation

# These hand their work to a function of the user's.
_DELEGATING = (transformers.PrefixConstrainedLogitsProcessor,)
_DRAFTING = "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer"


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    if model.config.is_encoder_decoder or _has_own_loop(type(model)):
        return type(model).generate(model, *args, **kwargs)
    Engine.of(model).ran_on("module", "beams and the like stay with transformers")
    return type(model).generate(view_with(model, _Loops), *args, **kwargs)


def _has_own_loop(cls: type) -> bool:
    names = [name for name in vars(transformers_private.GenerationLoops) if name[1] != "_"]
    plain = transformers.GenerationMixin
    return any(getattr(cls, name, None) is not getattr(plain, name, None) for name in names)


class _Loops(transformers_private.GenerationLoops):
    """The mixin of the view that `generate` runs on."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Engine.in_view(self).model(*args, **kwargs)

    def run_loop(self, plain: Callable[..., Any], ids: Tensor, /, **options: Any) -> Any:
        engine, config = Engine.in_view(self), options["generation_config"]
        cache = options.get(transformers_private.cache_argument())
        undrafted = {name: value for name, value in options.items() if name not in _DRAFTING}
        draft = options.get("assistant_model")
        # A draft with other tokens needs transformers, as does a model that drafts for itself.
        is_ours = options.get("assistant_tokenizer") is None and not config.assistant_early_exit
        reason = why_plain(engine.model, ids, undrafted if is_ours else options)
        if not reason:
            speculation = Speculation.of(engine, draft, is_asked="inputs_tensor" in options)
            scheduler = Scheduler(engine, len(ids), speculation)
            if not (reason := GenerateCall.why_not(scheduler, ids, undrafted)):
                with scheduler.working():
                    return _loop(GenerateCall(scheduler, ids, undrafted), ids, config, undrafted)
        if "inputs_tensor" in options and holds_tokens(cache):
            # transformers would feed the whole prompt again. A draft changes no answer.
            options, plain = undrafted, transformers_private.plain_loop(engine.model)
        engine.ran_on("module", reason)
        output = plain(engine.model, ids, **options)
        engine.note["passes"] += getattr(output, "sequences", output).shape[1] - ids.shape[1]
        return output


class _Ends:
    """The stopping criteria. The two usual ones need no tensor."""

    def __init__(self, criteria: Any) -> None:
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.most_tokens, self.tokens = 1 << 60, set[int]()
        self.others = transformers.StoppingCriteriaList()
        for each in criteria:
            if is_stock(each, transformers.MaxLengthCriteria):
                self.most_tokens = min(self.most_tokens, each.max_length)
            elif is_stock(each, transformers.EosTokenCriteria):
                self.tokens.update(each.eos_token_id.flatten().tolist())
            else:
                self.others.append(each)

    def met(self, tokens: list[int], ids: _Ids, scores: Any) -> list[bool]:
        met = [token in self.tokens or ids.length >= self.most_tokens for token in tokens]
        if not self.others:
            return met
        theirs = self.others(ids.tensor(), scores).tolist()
        return [a or b for a, b in zip(met, theirs, strict=True)]


class _Ids:
    """The tokens so far, as a tensor whenever one is wanted."""

    def __init__(self, prompts: Tensor) -> None:
        self._tensor, self.length = prompts, prompts.shape[1]
        self._columns: list[list[int]] = []

    def add(self, tokens: list[int]) -> None:
        self._columns.append(tokens)
        self.length += 1

    def tensor(self) -> Tensor:
        if self._columns:
            new = torch.from_numpy(np.array(self._columns).T).to(self._tensor.device)
            self._tensor, self._columns = torch.cat([self._tensor, new], 1), []
        return self._tensor


def _loop(call: GenerateCall, prompts: Tensor, config: Any, options: dict[str, Any]) -> Any:
    processors, streamer = options["logits_processor"], options.get("streamer")
    ids, ends = _Ids(prompts), _Ends(options["stopping_criteria"])
    is_detailed = config.return_dict_in_generate
    scores: Any = () if is_detailed and config.output_scores else None
    raw_logits: Any = () if is_detailed and config.output_logits else None
    shows_scores = (scores, raw_logits) != (None, None)
    sampler = sampler_on(prompts.device, processors, config.do_sample, shows_scores=shows_scores)
    callbacks = [*processors, *ends.others, *([] if streamer is None else [streamer.put])]
    is_watched = any(foreign_in(each, "") or isinstance(each, _DELEGATING) for each in callbacks)
    # Samples that no processor, criterion or random stream ties together need not go in step.
    are_apart = len(prompts) > 1 and not (
        config.do_sample or processors or ends.others or is_detailed or is_watched
    )
    call.begin(ends.most_tokens, sampler, ends.tokens if are_apart else None, is_watched=is_watched)
    pad = transformers_private.pad_token(config) if ends.pads else None
    # A finished sample is computed on only for those who could see that.
    drops_finished = pad is not None and not (is_detailed or is_watched)
    is_finished = [False] * len(prompts)
    while not all(is_finished):
        if are_apart:
            tokens = call.next_column()
        else:
            logits = call.logits(ids.tensor)
            logits = logits.clone() if is_detailed else logits  # It may be a view of many more.
            tokens = sampler.choose(logits, ids.length, ids.tensor)
        if raw_logits is not None:
            raw_logits += (logits.to(prompts.device),)
        if scores is not None:
            scores += (sampler.scores,)
        if pad is not None and any(is_finished):
            tokens = [
                pad if done else token for token, done in zip(tokens, is_finished, strict=True)
            ]
        ids.add(tokens)
        if not are_apart:
            call.append(tokens)
        is_finished = [
            a or b for a, b in zip(is_finished, ends.met(tokens, ids, scores), strict=True)
        ]
        if drops_finished and any(is_finished):
            call.drop(is_finished)
        if streamer is not None:
            streamer.put(torch.from_numpy(np.array(tokens)))
    cache = call.finish(ids.length - 1)
    if streamer is not None:
        streamer.end()
    if not is_detailed:
        return ids.tensor()
    named = {transformers_private.cache_argument(): cache}
    return GenerateDecoderOnlyOutput(
        sequences=ids.tensor(), scores=scores, logits=raw_logits, **named
    )
