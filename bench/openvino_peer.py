"""openvino_peer.py GGUF THREADS '{"case": [prompt tokens, new tokens]}' prints each case's tokens a second.

It runs under a Python that has openvino-genai. A case of one new token times the prefill, any other the decode. Cases
with equally long prompts share one run.
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main(model: str, threads: str, cases: str) -> None:
    pipeline = openvino_genai.LLMPipeline(model, "CPU", INFERENCE_NUM_THREADS=int(threads))
    random = np.random.default_rng(0)

    def speeds(prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
        # New tokens every time, since the pipeline caches prefixes.
        prompt = openvino.Tensor(random.integers(100, 30_000, (1, prompt_tokens)))
        metrics = pipeline.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False).perf_metrics
        return 1000 * prompt_tokens / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean if new_tokens > 1 else 0

    shapes = json.loads(cases)
    found = {}
    for prompt_tokens, new_tokens in dict(sorted(shapes.values())).items():
        speeds(min(prompt_tokens, 512), min(new_tokens, 4))  # kernels are compiled for a shape on first use
        found[prompt_tokens] = speeds(prompt_tokens, new_tokens)
    print(json.dumps({name: found[prompt][new > 1] for name, (prompt, new) in shapes.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
