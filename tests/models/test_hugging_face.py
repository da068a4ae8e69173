"""Hugging Face models, with and without LoRA, train, generate and are exported."""

import pytest
import torch

import torchcrew as tc
from tests.support.models import assert_same
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.integration
PROBE = torch.arange(2, 10)[None]


def build_base():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config).double()


def build(kind):
    import peft

    net = build_base()
    if kind == "full":
        return net
    net.gradient_checkpointing_enable()
    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=2)).double()


def tune(kind, strategy, folder):
    with torch.device("cpu" if tc.is_main() else "meta"):
        net = build(kind)
    model = tc.wrap_model(net, strategy=strategy)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    text = torch.randint(1, 32, (4, 7), generator=torch.Generator().manual_seed(0))
    text = text.chunk(tc.get_world_size())[tc.get_rank()]
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=text, labels=text).loss.backward()
        optimizer.step()
    model.eval()
    tokens = model.generate(input_ids=PROBE, max_new_tokens=6 - 3 * tc.get_rank(), do_sample=False)
    logits = model(PROBE).logits.detach()

    checkpointer = tc.Checkpointer(folder / "run", model=model)
    checkpointer.export(folder / "exported/model.safetensors")
    checkpointer.export(folder / "adapter/adapter_model.safetensors")
    if tc.is_main() or strategy == "fsdp":
        model.save_pretrained(folder / "by_all", is_main_process=tc.is_main())
    state = tc.full_state_dict(model)
    if tc.is_main():
        model.config.save_pretrained(folder / "exported")
        model.save_pretrained(folder / "saved", state_dict=state)
        if kind == "lora":
            model.peft_config["default"].save_pretrained(folder / "adapter")
    assert_same(model(PROBE).logits, logits)
    return tokens[0].tolist(), logits


def tune_all(runs, folder):
    return [tune(kind, strategy, folder / kind / strategy) for kind, strategy in runs]


def test_models_train_generate_and_open_with_from_pretrained(tmp_path):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    runs = [(kind, strategy) for kind in ("full", "lora") for strategy in ("ddp", "fsdp")]
    ranks = on_ranks(2, tune_all, runs, tmp_path)
    for (kind, strategy), first, second in zip(runs, *ranks, strict=True):
        tokens, logits = tune(kind, strategy, tmp_path / "alone")
        assert not torch.allclose(logits, build_base()(PROBE).logits, atol=1e-4)
        assert (first[0], second[0]) == (tokens, tokens[:-3])
        folder = tmp_path / kind / strategy
        opened = [AutoModelForCausalLM.from_pretrained(folder / "exported", dtype=torch.float64)]
        names = ["saved", "by_all"]
        if kind == "full":
            opened += [AutoModelForCausalLM.from_pretrained(folder / n) for n in names]
        else:
            names.append("adapter")
            opened += [peft.PeftModel.from_pretrained(build_base(), folder / n) for n in names]
        for found in first[1], *(model(PROBE).logits for model in opened):
            assert_same(found, logits, 1e-5)
