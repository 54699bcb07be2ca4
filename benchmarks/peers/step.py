"""Times a network's training step and inference in PyTorch. Prints JSON, with seconds per batch.

usage: step.py CONFIG BATCH_SIZE stock|tuned|compiled

`tuned` is channels-last with fused Adam, in bfloat16 where the hardware supports it. `compiled` adds torch.compile.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import networks
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

config_name, batch_size, mode = sys.argv[1], int(sys.argv[2]), sys.argv[3]
device = "cuda" if torch.cuda.is_available() else "cpu"
use_bfloat16 = mode != "stock" and (device == "cuda" or torch.cpu._is_avx512_bf16_supported())
torch.backends.cudnn.benchmark = True
segmenter, discriminator = networks.NETWORKS_BY_CONFIG[config_name](), networks.build_patchgan()
optimizers = []
for network in (segmenter, discriminator):
    network.to(device, memory_format=torch.contiguous_format if mode == "stock" else torch.channels_last)
    optimizers.append(
        torch.optim.Adam(network.parameters(), 1e-4, (0.5, 0.999), fused=None if mode == "stock" else True)
    )
    if mode == "compiled":
        network.compile()
images = torch.rand(batch_size, 1, 256, 256, device=device)
masks = (images > 0.9).float()


def apply_discriminator(mask: torch.Tensor) -> torch.Tensor:
    return discriminator(torch.cat([images, mask], 1)).float()


def compute_adversarial_loss(logits: torch.Tensor, label: float) -> torch.Tensor:
    return cross_entropy(logits, torch.full_like(logits, label))


def run_train_step() -> None:
    """As in covid_jax, one pass of the discriminator over the generated mask serves both losses."""
    with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
        outputs = [output.float() for output in segmenter(images)]
        if config_name == "cgan":
            generated = outputs[0].sigmoid()
            fake_logits = apply_discriminator(generated)
            losses = [compute_adversarial_loss(fake_logits, 1) + 100 * (generated - masks).abs().mean()]
            losses.append(
                compute_adversarial_loss(apply_discriminator(masks), 1) + compute_adversarial_loss(fake_logits, 0)
            )
        else:
            losses = [sum(cross_entropy(output, masks) for output in outputs)]
    for loss, optimizer in zip(losses, optimizers, strict=False):
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"], retain_graph=loss is not losses[-1])
    for optimizer in optimizers[: len(losses)]:
        optimizer.step()


@torch.inference_mode()
def run_inference() -> None:
    with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
        segmenter.eval()(images)[0].sigmoid()


def measure_seconds(function: Callable[[], None]) -> float:
    call_count, times = 1 if device == "cpu" else 50, []
    for _ in range(6):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        getattr(torch, device).synchronize()
        times.append((time.perf_counter() - start_time) / call_count)
    return statistics.median(times[1:])


parameter_count = sum(parameter.numel() for parameter in segmenter.parameters())
print(
    json.dumps(
        {
            "step": measure_seconds(run_train_step),
            "inference": measure_seconds(run_inference),
            "parameters": parameter_count,
        }
    )
)
