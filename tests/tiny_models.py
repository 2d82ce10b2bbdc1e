"""Transformers architectures of every kind, made tiny from their configs.

>>> model, inputs = build_tiny("mixtral")
>>> model(**inputs).logits.shape
torch.Size([2, 12, 160])
"""

import copy

import torch
import transformers

VOCAB, BATCH, LENGTH = 160, 2, 12

TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**STACK, "intermediate_size": 128}
TEXT = {**TOKENS, **WIDE, "max_position_embeddings": 256}
GQA = {**TEXT, "num_key_value_heads": 2}
HEAD = {**GQA, "head_dim": 16}
GPT = {**TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FINE_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STATE = {**TOKENS, "hidden_size": 64, "num_hidden_layers": 2, "state_size": 8}
T5 = {
    **{"vocab_size": VOCAB, "d_model": 64, "d_kv": 16, "d_ff": 128},
    **{"num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
BART = {
    **{**TOKENS, "d_model": 64, "decoder_start_token_id": 1},
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}
VIT = {**WIDE, "image_size": 32, "patch_size": 8}
WAVE = {
    **{**TOKENS, **WIDE, "conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)},
    **{"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2},
}
IMAGE_TOKEN = VOCAB - 1


def tokens():
    ids = torch.randint(3, VOCAB - 8, (BATCH, LENGTH))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def targets():
    return {"decoder_input_ids": torch.randint(3, VOCAB - 8, (BATCH, LENGTH // 2))}


def token_pairs():
    return tokens() | targets()


def pixels():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32)}


def waves():
    return {"input_values": torch.randn(BATCH, 400)}


def spectra():
    return {"input_features": torch.randn(BATCH, 16, 64)} | targets()


def captions():
    return tokens() | pixels()


def pictures_in_text():
    inputs = captions()
    inputs["input_ids"][:, 1:5] = IMAGE_TOKEN
    return inputs


# fmt: off
_MODELS = {
    # Causal
    "llama": ("LlamaForCausalLM", tokens, GQA),
    "llama_tied": ("LlamaForCausalLM", tokens, GQA | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", tokens, GQA | {"sliding_window": 8}),
    "qwen2": ("Qwen2ForCausalLM", tokens, GQA),
    "qwen3": ("Qwen3ForCausalLM", tokens, HEAD),
    "gemma": ("GemmaForCausalLM", tokens, HEAD),
    "gemma2": ("Gemma2ForCausalLM", tokens, HEAD | {"sliding_window": 8}),
    "gemma3_text": ("Gemma3ForCausalLM", tokens, HEAD | {"sliding_window": 8}),
    "phi": ("PhiForCausalLM", tokens, TEXT),
    "phi3": ("Phi3ForCausalLM", tokens, GQA),
    "granite": ("GraniteForCausalLM", tokens, GQA),
    "olmo2": ("Olmo2ForCausalLM", tokens, GQA),
    "cohere": ("CohereForCausalLM", tokens, GQA),
    "stablelm": ("StableLmForCausalLM", tokens, GQA),
    "starcoder2": ("Starcoder2ForCausalLM", tokens, GQA),
    "gpt2": ("GPT2LMHeadModel", tokens, GPT),
    "gptj": ("GPTJForCausalLM", tokens, GPT | {"rotary_dim": 8}),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", tokens, GPT),
    "gpt_neox": ("GPTNeoXForCausalLM", tokens, TEXT),
    "opt": ("OPTForCausalLM", tokens, TOKENS | STACK | {"ffn_dim": 128, "word_embed_proj_dim": 32}),
    "bloom": ("BloomForCausalLM", tokens, TOKENS | {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "falcon": ("FalconForCausalLM", tokens, TOKENS | STACK),
    "mpt": ("MptForCausalLM", tokens, TOKENS | {"d_model": 64, "n_layers": 2, "n_heads": 4}),
    # Experts
    "mixtral": ("MixtralForCausalLM", tokens, GQA | EXPERTS),
    "qwen2_moe": ("Qwen2MoeForCausalLM", tokens,
                  GQA | FINE_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", tokens, HEAD | FINE_EXPERTS),
    "granitemoe": ("GraniteMoeForCausalLM", tokens, GQA | EXPERTS),
    "gpt_oss": ("GptOssForCausalLM", tokens, HEAD | EXPERTS | {
        "sliding_window": 8, "max_position_embeddings": 131072}),
    "olmoe": ("OlmoeForCausalLM", tokens, GQA | {"num_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", tokens, TEXT | {
        "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
        "topk_group": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1,
        "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
        "v_head_dim": 16}),
    # State-space, recurrent and hybrid
    "mamba": ("MambaForCausalLM", tokens, STATE),
    "mamba2": ("Mamba2ForCausalLM", tokens,
               STATE | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8}),
    "falcon_mamba": ("FalconMambaForCausalLM", tokens, STATE),
    "jamba": ("JambaForCausalLM", tokens, GQA | {
        "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8}),
    "lfm2": ("Lfm2ForCausalLM", tokens, GQA | {"layer_types": ["conv", "full_attention"]}),
    "rwkv": ("RwkvForCausalLM", tokens, TOKENS | {"hidden_size": 64, "num_hidden_layers": 2}),
    # Encoders
    "bert": ("BertForMaskedLM", tokens, TEXT),
    "roberta": ("RobertaForSequenceClassification", tokens, TEXT),
    "distilbert": ("DistilBertForQuestionAnswering", tokens,
                   TOKENS | {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 128}),
    "albert": ("AlbertForMaskedLM", tokens, TEXT | {"embedding_size": 32}),
    "electra": ("ElectraForTokenClassification", tokens, TEXT | {"embedding_size": 32}),
    "deberta_v2": ("DebertaV2Model", tokens,
                   TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "mpnet": ("MPNetModel", tokens, TEXT),
    "modernbert": ("ModernBertForMaskedLM", tokens, TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    # Encoder-decoders
    "t5": ("T5ForConditionalGeneration", token_pairs, T5),
    "mt5": ("MT5ForConditionalGeneration", token_pairs, T5),
    "switch_transformers": ("SwitchTransformersForConditionalGeneration", token_pairs, T5 | {
        "num_decoder_layers": 2, "num_experts": 4, "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1}),
    "bart": ("BartForConditionalGeneration", token_pairs, BART),
    "marian": ("MarianMTModel", token_pairs, BART),
    "pegasus": ("PegasusForConditionalGeneration", token_pairs, BART),
    "m2m_100": ("M2M100ForConditionalGeneration", token_pairs, BART),
    # Vision
    "vit": ("ViTForImageClassification", pixels, VIT),
    "beit": ("BeitForImageClassification", pixels, VIT | {"use_relative_position_bias": True}),
    "dinov2": ("Dinov2Model", pixels, STACK | {"image_size": 32, "patch_size": 8}),
    "swin": ("SwinForImageClassification", pixels, {
        "image_size": 32, "embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4],
        "window_size": 4}),
    "resnet": ("ResNetForImageClassification", pixels,
               {"embedding_size": 32, "hidden_sizes": [64, 128], "depths": [1, 1]}),
    "convnext": ("ConvNextForImageClassification", pixels,
                 {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1]}),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", pixels, {
        "image_size": 32, "depth_multiplier": 0.25, "finegrained_output": False,
        "initializer_range": 0.3}),
    "segformer": ("SegformerForSemanticSegmentation", pixels, {
        "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [32, 64],
        "patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2], "decoder_hidden_size": 64}),
    # Speech
    "whisper": ("WhisperForConditionalGeneration", spectra, BART | {
        "num_mel_bins": 16, "max_source_positions": 32, "max_target_positions": 256,
        "begin_suppress_tokens": None}),
    "wav2vec2": ("Wav2Vec2ForCTC", waves, WAVE),
    "hubert": ("HubertModel", waves, WAVE),
    "wavlm": ("WavLMForSequenceClassification", waves, WAVE),
    # Multimodal
    "clip": ("CLIPModel", captions,
             {"text_config": TEXT, "vision_config": VIT, "projection_dim": 32}),
    "siglip": ("SiglipModel", captions, {"text_config": TEXT, "vision_config": VIT}),
    "llava": ("LlavaForConditionalGeneration", pictures_in_text, {
        "text_config": GQA | {"model_type": "llama"}, "image_token_index": IMAGE_TOKEN,
        "vision_config": VIT | {"model_type": "clip_vision_model", "patch_size": 16},
        "image_seq_length": 4}),
    "gemma3": ("Gemma3ForConditionalGeneration", pictures_in_text, {
        "text_config": HEAD | {"sliding_window": 8}, "vision_config": VIT, "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN, "boi_token_index": VOCAB - 2,
        "eoi_token_index": VOCAB - 3}),
    "vision_encoder_decoder": ("VisionEncoderDecoderModel", lambda: pixels() | targets(), {
        "encoder": VIT | {"model_type": "vit"}, "decoder_start_token_id": 1, "pad_token_id": 0,
        "decoder": GPT | {"model_type": "gpt2", "add_cross_attention": True}}),
}
# fmt: on

ARCHITECTURES = list(_MODELS)


def recipe(name):
    """The name of the class, and the settings of its config."""
    class_name, _, settings = _MODELS[name]
    return class_name, copy.deepcopy(settings)


def build_tiny(name, **overrides):
    """A seeded float32 model in eval mode, and keyword inputs for it. `overrides` are config."""
    class_name, make_inputs, settings = _MODELS[name]
    model_class = getattr(transformers, class_name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**copy.deepcopy(settings | overrides)))
        # Biases and norms start as constants, which would hide one that was lost or swapped.
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
        return model.eval(), make_inputs()
