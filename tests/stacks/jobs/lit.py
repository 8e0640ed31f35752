"""Lightning, with self.log in its steps. The argument says whether the module or the steps are compiled."""

import os
import sys

import lightning
import torch
from both_ways import BACKEND, both_ways
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("error", (self(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


class Record(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *rest):
        self.seen.append({name: value.clone() for name, value in sorted(trainer.callback_metrics.items())})


def work(compiled):
    model, record = Model(), Record()
    loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 1)), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_epochs=3,
        callbacks=[record],
        logger=False,
        enable_progress_bar=False,
        default_root_dir=f"run-{compiled}",
    )
    if compiled and sys.argv[1] == "module":
        model = torch.compile(model, backend=BACKEND)
    elif compiled:
        model.training_step = torch.compile(model.training_step, backend=BACKEND)
        model.validation_step = torch.compile(model.validation_step, backend=BACKEND)
    trainer.fit(model, loader, loader)
    trainer.strategy.barrier()
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    return record.seen, list(saved), list(saved.values()), list(model.state_dict().values())


both_ways(work)
