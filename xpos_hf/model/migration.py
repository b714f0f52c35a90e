"""Loading checkpoints of earlier formats. A config states its format in `xpos_format`, except in format 1."""

from typing import Any

CHECKPOINT_FORMAT = 3

# In format 1, the files of code hold no checksum of their own. These are the checksums of all that were released.
FORMAT_1_CODE = """
    5dbaa560 21930d1a 287d1b62 b4483816 974335b3 1e16c5a8 9bdb957d 9254bbef d04897fa e4cf1314 17d0862f fa2780fd
    bd9fb0ed 8bb16336 b81999f1 cdf67729 4f8237f3 fe3556c7 2f6bdb20 6c0ff11b c887d5c4 d23d85b5 09b668f4 9853ee03
    8719fe45 3b3f0096 37e253d4 68252ae0 5289ca73 66a912b1 4a3ea231 89b71950 bdca2df6 544c92ce 13b39a83 be08cacb
    f20b0586 78b5190f c4143719 fefd568f 9402d388 a36bb7c2 94308128 aef6ea46 decf87e3 11cedcbb c93d564e ab91525f
    4b520d8f f1c1387b c9c04b33 5c5dc063 e5dccf93 b8956256 2fdfbb06 3037e1a5 ff8eedc1 dd8005bc 51b7bad0 f3642b96
    02513c77 65c88178 c3bea010 30b18384 fa5f7383 9689c475 e4f207f1 5560a2da 5844772a 55a956ca 7b632977 7d6b3bbe
    8f473e0e c10ce18d 62a1f7d2 64514492 81e240a0 89674c00"""


def migrate(stored: dict[str, Any], others: dict[str, Any]) -> None:
    """Bring a state dict, or a config's fields, to today's format. A config's `others` are its unknown keys."""
    if "trained_span" in stored:  # Only Trainer's checkpoints held the trained length, and under this name.
        stored["model.trained_length.tokens"] = stored.pop("trained_span")
    if not stored.get("transformers_version"):  # A state dict, or a config that was never saved.
        return
    if not stored.get("xpos_format"):
        _from_format_1(stored, others)
    if (stored.get("xpos_format") or 1) <= 2:
        head_dim = stored["head_dim"] or stored["hidden_size"] // stored["num_attention_heads"]
        for name, value in unshifted_settings(head_dim).items():
            if stored[name] is None:
                stored[name] = value


def unshifted_settings(head_dim: int) -> dict[str, Any]:
    """Up to format 2, a global layer had the other layers' heads, and did not shift its keys."""
    return {"global_head_dim": head_dim, "global_key_shift": False}


def _from_format_1(stored: dict[str, Any], others: dict[str, Any]) -> None:
    # Format 1 saved every field as a number, with a record of the fields that were left at their defaults. If such a
    # field differs from the value that the other fields imply, it has been edited, and so counts as set explicitly.
    unchosen = others.pop("derived_settings", {"reread_tokens": 0})
    heads = stored["num_attention_heads"]
    followed = {"num_key_value_heads": heads, "head_dim": stored["hidden_size"] // heads}
    followed |= dict.fromkeys(("attention_block_size", "xpos_scale_base"), stored["training_length"] // 2)
    for name, value in unchosen.items():
        if stored.get(name) == value == followed.get(name, value):
            stored[name] = None
            if (name, value) == ("reread_tokens", 0):
                del stored[name]
    # Training on short sequences lowered `training_length` itself, and noted both numbers.
    if (fitted := others.pop("fitted_length", None)) and fitted[1] == stored["training_length"]:
        stored["training_length"], stored["trained_length"] = fitted
