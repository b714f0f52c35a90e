import pytest
import torch
from helpers import VOCAB, KernelLog, assert_close, error, llama_twin, random_ids, tiny_model
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from xpos_hf.model import loss


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "chunk_tokens", lambda _: 5)


def loss_and_gradients(model, ids, autocast=None, scale=1.0, **options):
    model.zero_grad()
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        value = model(ids, **options).loss
    (value * scale).backward()
    return value, torch.cat([weight.grad.flatten() / scale for weight in model.parameters() if weight.requires_grad])


IDS = random_ids(3, 8)
LABELS = IDS.where(IDS % 3 > 0, -100)


@pytest.mark.parametrize(
    "options",
    [
        {"labels": LABELS},
        {"labels": LABELS, "num_items_in_batch": 40},
        {"labels": IDS, "shift_labels": LABELS, "num_items_in_batch": torch.tensor(7)},
        {"labels": IDS, "ignore_index": int(IDS[0, 3])},
        {"labels": LABELS[:, -4:], "logits_to_keep": 4},
    ],
)
def test_loss_and_gradients_are_llamas(options):
    model = tiny_model(position_embedding_type="rope")
    ours = loss_and_gradients(model, IDS, chunked_loss=True, **options)
    for actual, expected in zip(ours, loss_and_gradients(llama_twin(model), IDS, **options), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mixed", [True, False])
def test_in_16_bits_it_is_as_precise_as_the_whole_logits(dtype, mixed):
    model = tiny_model(tie_word_embeddings=True)
    exact = loss_and_gradients(model, IDS, labels=LABELS)
    options = {"labels": LABELS, "autocast": dtype if mixed else None, "scale": 256.0}
    model = model if mixed else model.to(dtype)
    whole, chunked = (loss_and_gradients(model, IDS, chunked_loss=switch, **options) for switch in (False, True))
    assert chunked[0].dtype == torch.float32
    assert_close(chunked[0], whole[0], 1e-5)
    assert error(chunked[1], exact[1]) < 1.5 * error(whole[1], exact[1])


@pytest.mark.parametrize("modules", [["q_proj"], ["q_proj", "lm_head"]])
def test_a_frozen_or_adapted_head(modules):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=modules, init_lora_weights=False))
    results = (loss_and_gradients(model, IDS, labels=LABELS, chunked_loss=switch) for switch in (True, False))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("change", ["class", "instance", "hook", "backward hook", "global hook", "bias"])
def test_a_head_that_does_more_than_multiply_is_called(change, monkeypatch, request):
    model, stock = tiny_model(), torch.nn.Linear.forward
    head, (_, unchanged) = model.lm_head, loss_and_gradients(model, IDS, labels=LABELS)
    match change:
        case "class":
            monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, states: 2 * stock(self, states))
        case "instance":
            head.forward = lambda states: 2 * stock(head, states)
        case "hook":
            head.register_forward_hook(lambda _, inputs, output: 2 * output)
        case "backward hook":
            head.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
        case "global hook":
            register = torch.nn.modules.module.register_module_forward_hook
            request.addfinalizer(register(lambda module, _, output: 2 * output if module is head else None).remove)
        case "bias":
            head.bias = torch.nn.Parameter(torch.arange(VOCAB) / 9, requires_grad=False)
    chunked, whole = (loss_and_gradients(model, IDS, labels=LABELS, chunked_loss=x)[1] for x in (True, False))
    assert_close(chunked, whole, 1e-5)
    assert error(chunked, unchanged) > 1e-2


def test_no_tensor_holds_all_logits():
    model, ids, largest = tiny_model(vocab_size=40 * VOCAB), random_ids(12, 8), {}
    for switch in (True, False):
        with KernelLog() as log:
            model(ids, labels=ids, chunked_loss=switch).loss.backward()
        largest[switch] = log.largest
    assert largest == {True: model.lm_head.weight.numel(), False: ids.numel() * 40 * VOCAB}


def test_the_configs_switch_leaves_logits_everywhere_but_in_training():
    model = tiny_model(chunked_loss=True)
    assert model(IDS, labels=IDS).logits is not None
    assert model.train()(IDS).logits is not None
    assert model(IDS, labels=IDS).logits is None
    assert tiny_model().train()(IDS, labels=IDS).logits is not None


def test_a_stock_trainer_takes_llamas_step_and_still_evaluates_logits(tmp_path):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
    model = tiny_model(position_embedding_type="rope", chunked_loss=True)
    llama, sizes = llama_twin(model), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    for each in (model, llama):
        plain = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "use_cpu": True}
        trainer = Trainer(each, TrainingArguments(tmp_path, max_steps=2, **sizes, **plain), train_dataset=rows)
        trainer.train()
        assert trainer.predict(rows).predictions.shape == (3, 8, VOCAB)
    for name, weight in llama.named_parameters():
        assert_close(model.get_parameter(name), weight, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_it_compiles_as_one_graph(autocast):
    model, options = tiny_model(), {"labels": LABELS, "use_cache": False, "chunked_loss": True, "autocast": autocast}
    torch.compiler.reset()
    compiled = loss_and_gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), IDS, **options)
    for actual, expected in zip(compiled, loss_and_gradients(model, IDS, **options), strict=True):
        assert_close(actual, expected, 2e-2 if autocast else 1e-5)
