"""A real vLLM with Triton's attention and random weights. It knows nothing of autotune.

    python -m scripts.bench.server steps [--eager]         Times a prefill and five kinds of decode.
    python -m scripts.bench.server prefill                 Times a prefill that is in a graph.
    python -m scripts.bench.server logits FILE [FLAG]      Saves the logits at other lengths.
    python -m scripts.bench.server compare FILE OTHER...   Compares saved logits with FILE's.

The logits' FLAG is --float32, for a reference, or --fault. The model is half of Qwen3-30B's layers.
docs/benchmarks.md has the commands that tune and judge it.
"""

import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

MODEL = Path(__file__).parent / "data" / "moe_model"
DECODE_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 16, 64, 256]}
PREFILL_GRAPH = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4096]}
TIMED = [(1, 512), (16, 512), (64, 512), (256, 512), (64, 2048)]
"""Each decode step's batch and tokens of context."""
CHECKED = [(1, 3001), (1, 1337), (16, 777), (64, 1531), (256, 301)]
DECODE_STEPS = 60


class Engine:
    def __init__(self, graphs: dict[str, Any], cache_gigabytes: int, **more: Any) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that each step can be timed.
        from vllm import LLM

        self.llm = LLM(
            str(MODEL),
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=4224,
            max_num_seqs=256,
            max_num_batched_tokens=4096,
            attention_backend="TRITON_ATTN",
            moe_backend="triton",
            compilation_config={"mode": 0, **graphs},
            enforce_eager=not graphs,
            gpu_memory_utilization=0.1,
            kv_cache_memory_bytes=cache_gigabytes << 30,
            enable_prefix_caching=False,
            **more,
        )
        self._random, self._requests = random.Random(0), 0

    def serve(self, batch: int, context: int, steps: int) -> list[float]:
        """Prefill a batch, and return the milliseconds of each step, the prefills' first."""
        from vllm import SamplingParams

        engine, ids = self.llm.llm_engine, []
        endless = SamplingParams(max_tokens=4224 - context, ignore_eos=True, detokenize=False)
        for _ in range(batch):
            self._requests += 1
            prompt = {"prompt_token_ids": self._random.choices(range(1000, 100_000), k=context)}
            engine.add_request(str(self._requests), prompt, endless)
            ids.append(str(self._requests))
        times = []
        for _ in range(batch * context // (4096 - batch) + 2 + steps):
            began = time.perf_counter()
            engine.step()
            times.append((time.perf_counter() - began) * 1e3)
        engine.abort_request(ids)
        while engine.has_unfinished_requests():
            engine.step()
        torch.cuda.synchronize()
        return times


def steps(*flags: str) -> None:
    engine = Engine({} if "--eager" in flags else DECODE_GRAPHS, cache_gigabytes=20)
    for batch, context in TIMED:
        times = engine.serve(batch, context, DECODE_STEPS)[-DECODE_STEPS + 10 :]
        print(f"decode {batch} x {context}: {statistics.median(times):.3f} ms", flush=True)
    time_prefill(engine)


def prefill() -> None:
    """Outside a graph, a prefill cannot be faster than the CPU launches its kernels."""
    time_prefill(Engine(PREFILL_GRAPH, cache_gigabytes=20))


def time_prefill(engine: Engine) -> None:
    from vllm import SamplingParams

    prefills, one_token = [], SamplingParams(max_tokens=1, detokenize=False)
    for seed in range(4):
        draw = random.Random(seed).choices
        prompts = [{"prompt_token_ids": draw(range(1000, 100_000), k=4096)} for _ in range(6)]
        began = time.perf_counter()
        engine.llm.generate(prompts, one_token, use_tqdm=False)
        prefills.append((time.perf_counter() - began) * 1e3 / len(prompts))
    print(f"prefill 4096: {statistics.median(prefills):.2f} ms", flush=True)


def enlarge_weights(model: torch.nn.Module) -> None:
    """vLLM's random weights are so small that attention is uniform, and a fault would not show."""
    generator = torch.Generator("cuda").manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.fill_(1.5 if "q_norm" in name or "k_norm" in name else 1)
        else:
            # Rounding can route a token to another expert, which must not drown all else.
            scale = 0.1 if "w2" in name else 1
            values = torch.empty_like(weight, dtype=torch.bfloat16)
            values.normal_(0, scale * weight.shape[-1] ** -0.5, generator=generator)
            weight.data.copy_(values)


def plant_fault() -> None:
    """Change the tile of split attention, but not of the kernel that joins its parts."""
    from vllm.v1.attention.ops.triton_unified_attention import kernel_unified_attention as kernel

    run = kernel.run
    kernel.run = lambda *args, **kwargs: run(*args, **kwargs | {"TILE_SIZE": 128})


def logits(path: str, *flags: str) -> None:
    dtype = "float32" if "--float32" in flags else "bfloat16"
    two_layers = {"num_hidden_layers": 2}
    engine = Engine(DECODE_GRAPHS, cache_gigabytes=2, dtype=dtype, hf_overrides=two_layers)
    engine.llm.apply_model(enlarge_weights)
    seen: list[torch.Tensor] = []

    def force_token(module: object, inputs: object, output: torch.Tensor) -> torch.Tensor:
        """Every run must go on from the same tokens."""
        seen.append(output[:, :1024].float().cpu())
        forced = torch.full_like(output, -1e4)
        forced[:, 1000 + len(seen)] = 0
        return forced

    engine.llm.apply_model(lambda model: model.logits_processor.register_forward_hook(force_token))
    saved = {}
    for batch, context in CHECKED:
        seen.clear()
        engine.serve(batch, context, steps=12)
        saved[f"{batch} x {context}"] = torch.cat(seen)
    torch.save(saved, path)


def compare(path: str, *others: str) -> None:
    expected = torch.load(path)
    for other in others:
        print(f"{other}, the worst row's error as a share of its norm:")
        for name, found in torch.load(other).items():
            errors = (found - expected[name]).norm(dim=1) / expected[name].norm(dim=1)
            print(f"  {name}: {errors.max():.1e}, and the median row's {errors.median():.1e}")


if __name__ == "__main__":
    if "--fault" in sys.argv:
        plant_fault()
    modes: dict[str, Any] = {mode.__name__: mode for mode in (steps, prefill, logits, compare)}
    modes[sys.argv[1]](*sys.argv[2:])
