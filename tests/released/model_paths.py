"""What the model computes on each of its paths, through public names alone, so that any release can run this."""

import torch
from helpers import left_padded, random_ids, tiny_model
from transformers import ContinuousBatchingConfig

MODELS = {
    "xpos": {},
    "sinks": {"position_embedding_type": "rope", "num_sink_tokens": 2, "qk_norm": True, "attention_bias": True},
    "alibi": {"position_embedding_type": "alibi", "num_sink_tokens": 1},
    "full": {"blockwise": False},
    "eager": {"attn_implementation": "eager", "num_sink_tokens": 1},
    "lookback": {"lookback_keys": 2, "num_sink_tokens": 1},
    "mixed": {"retention_layers": [0]},
    "fewer blocks": {"prompt_blocks": 2, "num_hidden_layers": 3},
}


def results_of(name):
    model = tiny_model(**MODELS[name])
    return {f"{name}: {key}": value.detach().contiguous() for key, value in (*training(model), *generating(model))}


def training(model):
    for width in (7, 21):
        ids = random_ids(2, width)
        kinds = {
            "plain": {},
            "padded": {"attention_mask": (ids > 9).long()},
            "packed": {"position_ids": torch.arange(width)[None] % 11 % (width - 2)},
        }
        for kind, inputs in kinds.items():
            is_real = inputs.get("attention_mask", ids) > 0
            yield f"{kind} {width} logits", model(ids, **inputs).logits[is_real][:, :8]
            labels = ids.where(is_real & is_real.roll(1, dims=1), -100)
            for chunked in (False, True):
                loss = model(ids, labels=labels, chunked_loss=chunked, **inputs).loss
                gradients = torch.autograd.grad(loss, list(model.parameters()))
                yield f"{kind} {width} {chunked} gradients", torch.cat([x.flatten()[-8:] for x in gradients])


def generating(model):
    config, options = model.config, {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    modes = {"default": {}, "chunks": {"prefill_chunk_size": 4}, "no cache": {"use_cache": False}}
    if config.blockwise and not config.lookback_keys:
        modes["static"] = {"cache_implementation": "static"}
    for lengths in ((6,), (45,), (3, 38)):
        ids, mask = left_padded([random_ids(length) for length in lengths])
        for mode, more in modes.items():
            output = model.generate(ids, attention_mask=mask, pad_token_id=0, **options, **more)
            yield f"{lengths} {mode}", torch.stack(output.logits)[..., :8]
    if config.blockwise and not config.lookback_keys and not config.retention_layers:
        prompts, pages = [random_ids(length).tolist() for length in (3, 45)], ContinuousBatchingConfig(page_size=4)
        results = model.generate_batch(prompts, None, pages, max_new_tokens=10).values()
        yield "batched", torch.tensor([result.generated_tokens for result in results])
