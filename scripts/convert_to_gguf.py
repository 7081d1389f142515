"""Downloads a SmolLM2 model from the Hugging Face Hub and writes it as a Q8_0 GGUF file, for `make test-llama`.

Usage: convert_to_gguf.py REPOSITORY OUTPUT_PATH
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize


def download_file(repository: str, name: str) -> bytes:
    return Path(hf_hub_download(repository, name)).read_bytes()


def add_hyperparameters(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict, tokenizer: dict) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def interleave_rotary_rows(weights: np.ndarray, head_count: int) -> np.ndarray:
    """Transformers pairs row i of a head with row i + half for the rotation, and llama.cpp pairs adjacent rows."""
    halves = weights.reshape(head_count, 2, -1, weights.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weights.shape)


def add_tensors(writer: gguf.GGUFWriter, config: dict, checkpoint: bytes) -> None:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in sorted(deserialize(checkpoint)):
        if tensor["dtype"] != "BF16":
            sys.exit(f"Tensor {name} has dtype={tensor['dtype']}. Only BF16 checkpoints are supported.")
        data = np.frombuffer(tensor["data"], np.uint8)
        weights = gguf.dequantize(data, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if head_count := head_counts.get(name.split(".")[-2]):
            weights = interleave_rotary_rows(weights, head_count)
        dtype = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weights, dtype), raw_dtype=dtype)


def convert_model(repository: str, output_path: Path) -> None:
    config = json.loads(download_file(repository, "config.json"))
    partial_path = output_path.with_suffix(".partial")  # make must not take an interrupted file as up to date
    writer = gguf.GGUFWriter(partial_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, config, json.loads(download_file(repository, "tokenizer.json")))
    add_tensors(writer, config, download_file(repository, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(output_path)


if __name__ == "__main__":
    convert_model(sys.argv[1], Path(sys.argv[2]))
