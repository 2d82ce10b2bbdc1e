"""A UNet pipeline and a transformer pipeline of diffusers, built from configs.

>>> picture(unet_pipeline()).shape
torch.Size([1, 3, 16, 16])
"""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<pad>", "</s>", "a", "photo", "of", "cat"]
CALL = {"prompt": "a photo of a cat", "height": 16, "width": 16}
STEPS = 3


def picture(pipeline, **changes):
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": STEPS, "output_type": "pt", **CALL, **changes}
    return pipeline(generator=torch.Generator().manual_seed(0), **options).images


def unet_pipeline(width=32, layers=1):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(width, width),
        layers_per_block=layers,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=width,
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(
        _vae(), _clip(width, layers), _tokenizer(), unet.eval(), scheduler, **absent
    )


def transformer_pipeline(width=32, layers=1):
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=layers,
        num_single_layers=layers,
        attention_head_dim=16,
        num_attention_heads=width // 16,
        joint_attention_dim=width,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    sizes = {"d_model": width, "d_ff": 4 * width, "d_kv": 16, "num_heads": 2, "num_layers": layers}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=32, **sizes))
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        _vae(shift_factor=0.1),
        _clip(32, 1),
        _tokenizer(),
        t5.eval(),
        _tokenizer(),
        transformer.eval(),
    )
    return pipeline


PIPELINES = {"unet": unet_pipeline, "transformer": transformer_pipeline}
"""By the name of the denoiser."""


def call_of(denoiser):
    return CALL | ({"max_sequence_length": 8} if denoiser == "transformer" else {})


def _vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": (16, 16), "norm_num_groups": 8, "layers_per_block": 1}
    return diffusers.AutoencoderKL(**blocks, **sizes, **settings).eval()


def _clip(width, layers):
    config = transformers.CLIPTextConfig(
        vocab_size=32,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=2,
    )
    return transformers.CLIPTextModel(config).eval()


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=8, **special
    )
