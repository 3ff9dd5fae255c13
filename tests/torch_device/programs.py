"""Programs as people write them, which name no device. Usage: programs.py LIBRARY FOLDER"""

import os
import sys

import torch
import torch.nn.functional as F

import smalt.torch  # noqa: F401

PROCESSES = int(os.environ.get("WORLD_SIZE", 1))


def tiny_gpt2(dropout=0.0):
    import transformers

    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, **rates, initializer_range=0.3, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def lora_trainer(folder, dropout=0.0, **options):
    import peft
    import transformers

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    model = peft.get_peft_model(tiny_gpt2(dropout), config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (4, 8))]
    defaults = {"max_steps": 4, "learning_rate": 0.03, "logging_steps": 1, "save_steps": 2}
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=4 // PROCESSES,
        report_to=[],
        disable_tqdm=True,
        **defaults | options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def losses_of(trainer, **options):
    trainer.train(**options)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def fit_with_lightning(lightning, folder, **options):
    """The trained module, which has noted its losses and what its layers gave."""

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
            )
            self.losses = []

        def training_step(self, batch):
            self.scores = self.layers(batch[0])
            loss = F.cross_entropy(self.scores, batch[1])
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            self.losses.append(self.all_gather(loss.detach()).mean().item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    torch.manual_seed(0)
    module, x = Classifier(), torch.randn(16, 4)
    data = torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=4, gradient_clip_val=1.0, **quiet, **options
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=16 // PROCESSES))
    return module


if __name__ == "__main__":
    library, folder = sys.argv[1:]
    if library == "transformers":
        trainer = lora_trainer(folder)
        losses, place = losses_of(trainer).tolist(), trainer.model.device
    else:
        import pytorch_lightning

        module = fit_with_lightning(pytorch_lightning, folder, devices=PROCESSES, strategy="ddp")
        losses, place = module.losses, module.scores.device
    assert place == torch.device("smalt", torch.distributed.get_rank())
    assert torch.distributed.get_world_size() == PROCESSES
    if torch.distributed.get_rank() == 0:
        print(*(f"loss {loss:.6f}" for loss in losses), sep="\n")
