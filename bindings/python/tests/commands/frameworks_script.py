"""The stock loops of Accelerate, Trainer and Lightning, which know nothing of Sirtaki, each against one process."""

import copy
import sys

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

TOKENS = torch.randint(32, (24, 8), generator=torch.manual_seed(0))
# Trainer divides by the number of labels, and nothing predicts the first.
TEXTS = [{"input_ids": it, "labels": it.index_fill(0, torch.tensor(0), -100)} for it in TOKENS]
DROPOUTS = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
SIZES = {
    "vocab_size": 32,
    "n_positions": 8,
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
FIRST = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **DROPOUTS))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer, loader, backward=torch.autograd.backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(model(**batch).loss)
        optimizer.step()


def with_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True)
    train(*accelerator.prepare(model, sgd(model), DataLoader(TEXTS, 3)), accelerator.backward)


def with_trainer(model):
    arguments = transformers.TrainingArguments(
        sys.argv[1],
        use_cpu=True,
        per_device_train_batch_size=3,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
    )
    transformers.Trainer(model, arguments, train_dataset=TEXTS).train()


def with_lightning(model):
    class Lit(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return sgd(self)

    lit = Lit()
    lit.model = model
    loader = DataLoader(TEXTS, 3, sampler=torch.utils.data.DistributedSampler(TEXTS, shuffle=False))
    lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True).fit(lit, loader)


alone = copy.deepcopy(FIRST)
train(alone, sgd(alone), DataLoader(TEXTS, 6))
for way in with_accelerate, with_trainer, with_lightning:
    way(model := copy.deepcopy(FIRST))
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    print(f"right {way.__name__} on {type(backend).__module__.split('.')[0]}\n", end="")
