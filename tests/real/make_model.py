"""Convert SmolLM2-135M-Instruct to a GGUF file for llama.cpp: make_model.py OUT.gguf."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def read_weights(path: Path) -> dict[str, NDArray[np.float32]]:
    """Read a safetensors file of bfloat16, a type that numpy lacks."""
    data = path.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    weights = {}
    for name, entry in json.loads(data[8:body]).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            upper_halves = np.frombuffer(data, "<u2", (end - start) // 2, body + start)
            bits = upper_halves.astype(np.uint32) * np.uint32(1 << 16)
            weights[name] = bits.view(np.float32).reshape(entry["shape"])
    return weights


def interleave(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Pair each head's rotary dimensions, which the checkpoint keeps in two halves."""
    rows = np.arange(len(weight)).reshape(heads, 2, -1).transpose(0, 2, 1)
    return weight.take(rows.ravel(), axis=0)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            kinds[token["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(m) if isinstance(m, list) else m for m in merges])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(settings["chat_template"])


def convert(out: Path) -> None:
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=FILES))
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(out, "llama")
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        add(config[key])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in read_weights(folder / "model.safetensors").items():
        if "q_proj" in name:
            weight = interleave(weight, config["num_attention_heads"])
        elif "k_proj" in name:
            weight = interleave(weight, config["num_key_value_heads"])
        # conda-forge's llama.cpp converts F16 in software, and runs Q8_0 three times as fast.
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim > 1 else "F32"]
        stored_name = f"{names[name.removesuffix('.weight')]}.weight"
        writer.add_tensor(stored_name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
