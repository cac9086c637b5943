"""llama.cpp's tokenizer, as a program for .venv-llama: a job in JSON on stdin, and the answer in JSON on stdout.

A job has the `path` of a file and `texts`. If it has `metadata` too, the `gguf` package first writes that file.
"""

import ctypes
import json
import sys

import gguf
import llama_cpp


def write(path, metadata):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"))
    for key, value in metadata.items():
        {list: writer.add_array, str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}[type(value)](
            key, value
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def encode(vocabulary, text):
    ids = (llama_cpp.llama_token * (3 * len(text) + 8))()
    return ids[: llama_cpp.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)]


def spell(vocabulary, token):
    spelling = ctypes.create_string_buffer(1024)
    length = llama_cpp.llama_token_to_piece(vocabulary, token, spelling, len(spelling), 0, True)
    return spelling.raw[:length].hex()


def answer(job):
    if "metadata" in job:
        write(job["path"], job["metadata"])
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    vocabulary = llama_cpp.llama_model_get_vocab(llama_cpp.llama_model_load_from_file(job["path"].encode(), params))
    tokens = range(llama_cpp.llama_vocab_n_tokens(vocabulary))
    return {
        "ids": [encode(vocabulary, text.encode()) for text in job["texts"]],
        "spellings": [spell(vocabulary, token) for token in tokens],
    }


if __name__ == "__main__":
    json.dump([answer(job) for job in json.load(sys.stdin)], sys.stdout)
