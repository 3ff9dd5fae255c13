"""Runs a real model for a few steps, and prints their losses and times as JSON.

It runs as a process of its own, since one that has the smalt device cannot train on CUDA's.
No model has dropout, so that devices can be compared step by step.
"""

import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from smalt._bench import compile_seconds, median_seconds

_COMPARED_STEPS = 6
_BATCHES = 4
_NEW_TOKENS = 32
_ADAMW = partial(torch.optim.AdamW, lr=1e-4)

Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Job:
    """A model on the CPU, its data, and how to get a loss from a batch."""

    model: Any
    batches: list[Batch]
    loss: Callable[..., Tensor]
    size: str
    optimizer: Callable[..., torch.optim.Optimizer] | None = _ADAMW


def _pictures(count: int, layout: torch.memory_format = torch.contiguous_format) -> list[Batch]:
    return [
        (
            torch.randn(count, 3, 224, 224).contiguous(memory_format=layout),
            torch.randint(1000, [count]),
        )
        for _ in range(_BATCHES)
    ]


def _resnet50(large: bool) -> Job:
    import transformers

    count = 64 if large else 4
    model: Any = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000)
    )
    # Faint residual branches, as is usual; otherwise rounding errors grow through the depth.
    for key, parameter in model.named_parameters():
        if key.endswith("layer.2.normalization.weight"):
            torch.nn.init.constant_(parameter, 0.1)
    return Job(
        model,
        _pictures(count),
        lambda x, y: model(pixel_values=x, labels=y).loss,
        f"batch {count}",
        partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    )


def _classifier(name: str, layout: torch.memory_format, large: bool) -> Job:
    count = 64 if large else 4
    model = importlib.import_module("timm").create_model(name).to(memory_format=layout)
    return Job(
        model, _pictures(count, layout), lambda x, y: F.cross_entropy(model(x), y), f"batch {count}"
    )


def _language_model(model: Any, count: int, length: int) -> Job:
    tokens = torch.randint(model.config.vocab_size, [_BATCHES, count, length])
    return Job(
        model,
        [(batch,) for batch in tokens],
        lambda x: model(input_ids=x, labels=x, use_cache=False).loss,
        f"{count} x {length} tokens",
    )


def _gpt2(large: bool) -> Job:
    import transformers

    config: Any = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model: Any = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Or else it logs a guess, which breaks a compiled graph.
    return _language_model(model, *((8, 512) if large else (2, 128)))


def _llama(large: bool) -> Job:
    import transformers

    config: Any = transformers.LlamaConfig(
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=8 if large else 2,
        num_attention_heads=12,
        num_key_value_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    return _language_model(model, *((8, 1024) if large else (2, 128)))


def _llama_of_changing_length(large: bool) -> Job:
    """No length comes twice in the steps that are run."""
    job = _llama(large)
    count, longest = job.batches[0][0].shape
    cuts = itertools.cycle(step * 37 % (longest // 2 + 1) for step in range(longest // 2 + 1))
    return Job(
        job.model,
        job.batches,
        lambda x: job.loss(x[:, next(cuts) :].contiguous()),
        f"{count} x {longest // 2} to {longest} tokens",
    )


def _generate(large: bool) -> Job:
    """A near tie may send devices down different texts, so only the first token is compared."""
    model = _llama(large).model.eval()

    def surprise_at_first_token(prompt: Tensor) -> Tensor:
        made = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        loss: Tensor = -made.logits[0].log_softmax(-1).max()
        return loss

    prompts: list[Batch] = [(prompt,) for prompt in torch.randint(3, 32000, [_BATCHES, 1, 32])]
    return Job(model, prompts, surprise_at_first_token, f"{_NEW_TOKENS} tokens, batch 1", None)


def _lstm(large: bool) -> Job:
    steps, count = (100, 64) if large else (25, 16)
    model = torch.nn.LSTM(256, 512, 2)
    batches: list[Batch] = [
        (torch.randn(steps, count, 256), torch.rand(512) / 10) for _ in range(_BATCHES)
    ]
    return Job(
        model,
        batches,
        lambda x, y: (model(x)[0].float() - y).square().mean(),
        f"{steps} steps, batch {count}",
    )


JOBS: dict[str, Callable[[bool], Job]] = {
    "resnet50": _resnet50,
    "gpt2": _gpt2,
    "vit": partial(_classifier, "vit_small_patch16_224", torch.contiguous_format),
    "mobilenet": partial(_classifier, "mobilenetv3_large_100", torch.contiguous_format),
    "convnext": partial(_classifier, "convnext_tiny", torch.channels_last),
    "llama": _llama,
    "llama-lengths": _llama_of_changing_length,
    "generate": _generate,
    "lstm": _lstm,
}


def stepper(
    job: Job, device: str, autocast: bool, mode: str | None = None
) -> Callable[[int], Tensor]:
    """Moves the job to the device, and returns what takes a step and gives its loss.

    A `mode` is torch.compile's. On a CPU, where the update is much of a step, it is compiled too.
    """
    job.model.to(device)
    batches = [[tensor.to(device) for tensor in batch] for batch in job.batches]
    optimizer = job.optimizer(job.model.parameters()) if job.optimizer else None
    loss_of = job.loss
    update: Callable[[], object] = optimizer.step if optimizer else lambda: None
    if mode and not optimizer:  # With this, `generate` compiles by itself.
        job.model.generation_config.cache_implementation = "static"
        if autocast:  # On any device, Transformers' static cache takes only the weights' dtype.
            job.model.to(torch.bfloat16)
    elif mode:
        loss_of = torch.compile(loss_of, mode=mode, fullgraph=True)
        update = update if autocast else torch.compile(update, mode=mode)

    def step(index: int) -> Tensor:
        if optimizer:
            optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = loss_of(*batches[index % _BATCHES])
        if optimizer:
            torch.autograd.backward(loss)
            update()
        return loss.detach()

    return step


def measure(
    name: str, device: str, large: bool, autocast: bool, whole: bool, mode: str | None = None
) -> dict[str, Any]:
    """Takes only the first step, unless `whole`."""
    if device == "smalt":
        importlib.import_module("smalt.torch")
    torch.manual_seed(0)
    job = JOBS[name](large)
    step = stepper(job, device, autocast, mode)
    losses, times = [], []
    for index in range(_COMPARED_STEPS if whole else 1):
        start = time.perf_counter()
        losses.append(float(step(index)))
        times.append(time.perf_counter() - start)
    found = {"size": job.size, "losses": losses, "first_seconds": times[0]}
    if whole and large:
        synchronize = torch.get_device_module(device).synchronize
        found["seconds"] = median_seconds(step, synchronize, rounds=3)
    elif whole:  # A CPU takes seconds for each, and has finished it when it returns.
        found["seconds"] = statistics.median(times[1:])
    return found | {"compile_seconds": compile_seconds()}


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
