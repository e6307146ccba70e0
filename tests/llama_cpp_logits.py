"""llama_cpp_logits.py LIBRARY GGUF OUT TOKEN... writes llama.cpp's logits after each token, as float32.

It is a program of its own since a file that llama.cpp cannot load may end the process.
"""

import sys
from ctypes import CDLL, POINTER, Structure, c_char_p, c_int8, c_int32, c_uint64, c_void_p, string_at
from pathlib import Path
from typing import Any


class Defaults(Structure):
    """Room for either struct of parameters, which are only passed on."""

    _fields_ = (("words", c_uint64 * 64),)


class Batch(Structure):
    _fields_ = (
        ("size", c_int32),
        ("tokens", POINTER(c_int32)),
        ("unused", c_void_p * 4),
        ("wants_logits", POINTER(c_int8)),
    )


def main(library: str, path: str, out: str, *words: str) -> None:
    llama = CDLL(library)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    call("backend_init", None)
    model = c_void_p(
        call("model_load_from_file", c_void_p, c_char_p(path.encode()), call("model_default_params", Defaults))
    )
    assert model, "llama.cpp cannot load the file"
    context = c_void_p(call("init_from_model", c_void_p, model, call("context_default_params", Defaults)))
    call("set_n_threads", None, context, 1, 1)
    count = len(words)
    batch = Batch(count, (c_int32 * count)(*map(int, words)), wants_logits=(c_int8 * count)(*[1] * count))
    assert call("decode", c_int32, context, batch) == 0
    vocabulary = call("vocab_n_tokens", c_int32, c_void_p(call("model_get_vocab", c_void_p, model)))
    Path(out).write_bytes(string_at(call("get_logits", c_void_p, context), 4 * count * vocabulary))


if __name__ == "__main__":
    main(*sys.argv[1:])
