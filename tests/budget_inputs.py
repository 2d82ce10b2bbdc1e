"""The largest inputs that a batch and a context allow a transformers model."""

import torch


def inputs_for(model, batch, context, picture_tokens=0, tiles=0):
    """What fills the batch and context, and the labels that go with it."""
    config, main, dtype = model.config, model.main_input_name, model.dtype
    ids = torch.randint(3, 150, (batch, context))
    inputs = {}
    if main == "input_ids" or hasattr(config, "text_config"):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][1:, 0] = 0
    if main == "pixel_values" or hasattr(config, "vision_config"):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", 224)
        counts = [batch, tiles] if tiles else [batch]
        inputs["pixel_values"] = torch.randn(*counts, 3, side, side, dtype=dtype)
    if hasattr(config, "image_token_id"):
        ids[:, 1 : 1 + picture_tokens] = config.image_token_id
    if main == "input_values":
        inputs[main] = torch.randn(batch, context * config.inputs_to_logits_ratio, dtype=dtype)
    if main == "input_features":
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        inputs[main] = torch.randn(shape, dtype=dtype)
    if model.get_output_embeddings() is not None:
        return inputs, {"labels": ids}
    if main == "pixel_values":
        return inputs, {"labels": torch.zeros(batch, dtype=torch.int64)}
    return inputs, {"labels": ids[:, :8] % 20} if main == "input_values" else {}
