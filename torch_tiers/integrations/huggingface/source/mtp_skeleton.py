"""A checkpoint's head for multi-token prediction (MTP), with its weights unread.

It is built as a language model of one block, so that whatever fuses the model fuses it too.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from torch_tiers._base import transformers_private
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.mtp_names import MtpNames
from torch_tiers.loading import corpus


def find_head(source: Source, model: Any, *, is_outline: bool = False) -> Any:
    """None if the checkpoint has none. Raises `FormatError` for a damaged or unknown one.

    For an outline nothing is downloaded, and a head that the config declares may be on `meta`.
    """
    names, tensors = MtpNames.of(model.config), None
    if source.gguf is not None:
        from torch_tiers.integrations.huggingface.gguf.mtp import head_tensors

        file = source.gguf if is_outline else source.repository.downloaded()  # type: ignore[attr-defined]
        try:
            tensors = head_tensors(file)
        except StorageError as error:
            raise FormatError(str(error)) from error
    elif not names.is_declared(model.config):
        return None
    elif not is_outline or source.has_weights_at_hand():
        tensors = names.split(source.tensors())[1]
    if (tensors is not None and not tensors) or not corpus.is_causal(model):
        return None
    with skeleton.building():
        head = _construct(model)
        if tensors is not None:
            _fill(head, tensors, has_own_names=source.packed or source.gguf is not None)
    return head.eval().requires_grad_(False)


def share_ends(head: Any, model: Any) -> None:
    """From now on the head's parameters include some of the model's."""
    head.model.embed_tokens = model.get_input_embeddings()
    head.lm_head = model.get_output_embeddings()
    head.model.rotary_emb = model.get_decoder().rotary_emb


def _construct(model: Any) -> Any:
    """On `meta`, and without the parts that it shares with the model."""
    config, classes = _config_of(model), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if model.is_remote_code() or type(config) not in classes:
        raise FormatError(f"transformers has no language model of its own for {config.model_type}")
    with skeleton.constructing(chosen := classes[type(config)], model.dtype, config):
        try:
            head = chosen(config)
        # Each constructor objects in its own way to a config that it cannot use.
        except Exception as error:
            raise FormatError(f"{chosen.__name__} of one block fails with {error!r}") from error
        stack, width = head.base_model, config.hidden_size
        if not all(hasattr(stack, name) for name in ("norm", "layers", "rotary_emb")):
            raise FormatError(f"{chosen.__name__} has other parts than a head that is known")
        stack.enorm, stack.hnorm = copy.deepcopy(stack.norm), copy.deepcopy(stack.norm)
        stack.eh_proj = nn.Linear(2 * width, width, bias=False)
    stack.embed_tokens = stack.rotary_emb = head.lm_head = None
    starts = tuple(MtpNames.of(config).starts)
    if other := [name for name in head.state_dict() if not name.startswith(starts)]:
        raise FormatError(f"{chosen.__name__} has {other[0]}, which no known head has")
    return head


def _config_of(model: Any) -> Any:
    """The head's block is like the model's last, but is never recurrent."""
    config = copy.deepcopy(model.config.get_text_config())
    if getattr(config, "is_heterogeneous", False):
        raise FormatError("the model's blocks each have a config of their own")
    config.num_hidden_layers, config.tie_word_embeddings = 1, False
    for name in "layer_types", "mlp_layer_types":
        if kinds := vars(config).get(name):
            vars(config)[name] = [kinds[-1].replace("linear_attention", "full_attention")]
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = 0
    return config


def _fill(head: Any, tensors: Mapping[str, Tensor], has_own_names: bool) -> None:
    """A checkpoint may also hold copies of the model's two ends, which are passed over."""
    conversions = [] if has_own_names else transformers_private.weight_conversions(head, None)
    transformers_private.load_tensors(head, tensors, head.dtype, conversions, device="cpu")
    for name, tensor in (*head.named_parameters(), *head.named_buffers()):
        if tensor.is_meta:
            raise FormatError(f"it has no {name.removeprefix('model.')} of the shape that fits")
