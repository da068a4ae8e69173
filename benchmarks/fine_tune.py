"""Five steps of a LoRA fine-tune with Hugging Face's Trainer, on a tiny model and made-up data."""

import sys
import tempfile
import time

import numpy as np
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sklearn.metrics import accuracy_score
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def score(prediction):
    return {"accuracy": accuracy_score(prediction.label_ids, prediction.predictions.argmax(-1))}


def main():
    set_seed(0)
    tokens = np.random.randint(1, 64, (256, 16))
    data = Dataset.from_dict({"input_ids": tokens, "labels": tokens[:, 0] % 2})
    data = data.train_test_split(test_size=32, seed=0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", vocab_size=64, num_hidden_layers=1, **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=5,
            learning_rate=1e-2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data["train"], compute_metrics=score)
        loss = trainer.train().training_loss
        scores = trainer.evaluate(data["test"])
    if trainer.is_world_process_zero():
        print(f"result: {loss:.6f} {scores['eval_loss']:.6f} {scores['eval_accuracy']}")
    if "hold" in sys.argv:
        time.sleep(600)


if __name__ == "__main__":
    main()
