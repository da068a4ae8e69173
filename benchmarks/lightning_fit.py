"""Five steps with Lightning's Trainer, on a tiny model and made-up data."""

import os
import sys
import time

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        return (self.layer(batch).squeeze(1) - batch.sum(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    lightning.seed_everything(0)
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(512, 8), 16, shuffle=True))
    if trainer.is_global_zero:
        print(f"result: {model.layer.weight.sum().item():.6f}")
    if "hold" in sys.argv:
        time.sleep(600)


if __name__ == "__main__":
    main()
