"""Saves a model with small random weights: `tiny_model.py sd|sd3 FOLDER`.

SGLang runs Stable Diffusion through diffusers, and has a native pipeline for Stable Diffusion 3.
The first has a NaN in its decoder, and the second in its denoiser.
"""

import string
import sys
from typing import Any

import diffusers
import generate
import torch
import transformers

WIDTH = generate.EMBEDDING
LETTERS = string.ascii_lowercase
WORDS = ["<|startoftext|>", "<|endoftext|>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]


def tokenizer() -> Any:
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def clip() -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "projection_dim": WIDTH}
    ids = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return transformers.CLIPTextConfig(**sizes, **ids, num_attention_heads=2, num_hidden_layers=2)


def sd() -> Any:
    parts = generate.tiny_pipeline().components
    parts |= {"tokenizer": tokenizer(), "text_encoder": transformers.CLIPTextModel(clip())}
    parts["vae"].decoder.conv_out.bias.data[0] = torch.nan
    return diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)


def sd3() -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        caption_projection_dim=64,
        joint_attention_dim=2 * WIDTH,
        pooled_projection_dim=2 * WIDTH,
    )
    transformer.proj_out.bias.data[0] = torch.nan
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
        shift_factor=0.06,
    )
    t5 = transformers.T5Config(
        vocab_size=len(WORDS),
        d_model=2 * WIDTH,
        d_kv=32,
        d_ff=32,
        num_heads=2,
        num_layers=1,
        feed_forward_proj="gated-gelu",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder=transformers.CLIPTextModelWithProjection(clip()),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip()),
        text_encoder_3=transformers.T5EncoderModel(t5),
        **{name: tokenizer() for name in ("tokenizer", "tokenizer_2", "tokenizer_3")},
    )


{"sd": sd, "sd3": sd3}[sys.argv[1]]().save_pretrained(sys.argv[2])
