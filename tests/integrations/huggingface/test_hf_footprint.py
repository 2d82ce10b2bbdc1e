"""The estimate against the bytes that torch's CPU allocator hands out."""

import itertools

import torch
from tiny_models import IMAGE_TOKEN

from torch_tiers.integrations.huggingface.load.footprint import footprint


def peak_bytes(work):
    """The most that `work` has allocated at once, temporaries inside kernels included."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def inputs_for(model, names, batch, context, dtype):
    config = model.config
    ids = torch.randint(3, 150, (batch, context))
    inputs = {name: ids for name in names if name.endswith("input_ids")}
    if "attention_mask" in names:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][1:, -1] = 0
    if getattr(config, "image_token_id", None):
        ids[:, 1:5] = IMAGE_TOKEN
    if "pixel_values" in names:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(batch, 3, side, side, dtype=dtype)
    if "input_values" in names:
        samples = context * config.inputs_to_logits_ratio
        inputs["input_values"] = torch.randn(batch, samples, dtype=dtype)
    if "input_features" in names:
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, dtype=dtype)
    return inputs


def inference(model, names, batch, context, dtype=torch.float32):
    """The measured peak and the estimate."""
    inputs = inputs_for(model.to(dtype), names, batch, context, dtype)
    with torch.no_grad():
        measured = peak_bytes(lambda: model(**inputs))
    estimate = footprint(model, batch=batch, context=context, dtype=dtype)
    return measured, estimate.kv_bytes + estimate.activation_bytes


def training(model, names, batch, context, dtype=torch.float32):
    inputs = inputs_for(model.to(dtype), names, batch, context, dtype)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    measured = peak_bytes(lambda: model(**inputs)[0].float().log_softmax(-1).mean().backward())
    estimate = footprint(model, batch=batch, context=context, dtype=dtype, training=True)
    return measured, estimate.kv_bytes + estimate.activation_bytes
