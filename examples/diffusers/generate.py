"""A real Stable Diffusion pipeline, traced. Its parts are tiny and have random weights, so it
downloads nothing, runs on a CPU in a moment, and draws noise.

    pip install torch diffusers transformers opentelemetry-sdk opentelemetry-exporter-otlp
    spanloom collect &
    python generate.py [--nan-at-step N]
"""

import argparse
from typing import Any

import diffusers
import torch
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from spanloom_stages import traced

SIZE, STEPS, GUIDANCE, EMBEDDING = 64, 4, 7.5, 32


def tiny_pipeline() -> Any:
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=EMBEDDING,
        layers_per_block=1,
        sample_size=SIZE // 2,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet, vae=vae, scheduler=scheduler, requires_safety_checker=False, **absent
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--nan-at-step", type=int, help="spoil the latents, to see it found")
    nan_at_step = parser.parse_args().nan_at_step
    provider = TracerProvider(resource=Resource.create({"service.name": "diffusers-example"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)

    pipeline = tiny_pipeline()
    prompt = torch.randn(1, 8, EMBEDDING, device=pipeline.device)
    with traced(
        pipeline, model="tiny-sd", width=SIZE, height=SIZE, steps=STEPS, guidance=GUIDANCE
    ) as report:

        def on_step_end(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> Any:
            if step == nan_at_step:
                tensors["latents"][0, 0, 0, 0] = torch.nan
            return report(pipeline, step, timestep, tensors)

        pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=torch.zeros_like(prompt),
            width=SIZE,
            height=SIZE,
            num_inference_steps=STEPS,
            guidance_scale=GUIDANCE,
            output_type="np",
            callback_on_step_end=on_step_end,
        )
    provider.shutdown()


if __name__ == "__main__":
    main()
