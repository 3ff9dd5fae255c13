"""Trains a model from `transformers` for a few steps, and prints their losses and time as JSON.

It runs as a process of its own, since one that has the smalt device cannot train on CUDA's.
"""

import importlib
import json
import statistics
import sys
import time
from typing import Any

import torch
import transformers

from smalt._bench import compile_seconds, median_seconds

_COMPARED_STEPS = 6
_BATCHES = 4


def _task(name: str, large: bool) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    """Without dropout, so that devices can be compared step by step."""
    if name == "resnet50":
        count = 64 if large else 4
        model: Any = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
        # Faint residual branches, as is usual; otherwise rounding errors grow through the depth.
        for key, parameter in model.named_parameters():
            if key.endswith("layer.2.normalization.weight"):
                torch.nn.init.constant_(parameter, 0.1)
        return model, [
            {
                "pixel_values": torch.randn(count, 3, 224, 224),
                "labels": torch.randint(1000, [count]),
            }
            for _ in range(_BATCHES)
        ]
    if name == "gpt2":
        config: Any = transformers.GPT2Config(
            resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        model = transformers.BertForMaskedLM(config)
    tokens = torch.randint(config.vocab_size, [_BATCHES, *((8, 512) if large else (2, 128))])
    return model, [{"input_ids": batch, "labels": batch} for batch in tokens]


def train(name: str, device: str, large: bool, autocast: bool) -> dict[str, Any]:
    if device == "smalt":
        importlib.import_module("smalt.torch")
    torch.manual_seed(0)
    model, batches = _task(name, large)
    model.to(device).train()
    batches = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
    optimizer = (
        torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        if name == "resnet50"
        else torch.optim.AdamW(model.parameters(), 1e-4)
    )

    def step(index: int) -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = model(**batches[index % _BATCHES]).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses, times = [], []
    for index in range(_COMPARED_STEPS):
        start = time.perf_counter()
        losses.append(float(step(index)))
        times.append(time.perf_counter() - start)
    if large:
        seconds = median_seconds(step, torch.get_device_module(device).synchronize, rounds=3)
    else:  # A CPU takes seconds for each, and has finished it when it returns.
        seconds = statistics.median(times[1:])
    return {"losses": losses, "seconds": seconds, "compile_seconds": compile_seconds()}


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1]))))
