"""Times prefill and plain decoding of a GGUF file beside llama.cpp's llama-bench, and the cost of verifying a draft.

The two engines take turns, with the same threads. Surefoot's figures are of whole requests, sampling included.
"""

import argparse
import json
import random
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

import torch
from tqdm import tqdm

from surefoot import LLM, SamplingParams
from surefoot.bench.common.machine import describe_machine, time_call
from surefoot.bench.common.stats import decode_seconds, decode_tokens
from surefoot.bench.decode import REPEATED_TOKEN, VERIFIED_TOKENS, step_seconds
from surefoot.errors import SurefootError

_PROMPT_TOKENS = 512
_REPLY_TOKENS = 128
_VERIFY_REPEATS = 4  # in each round


def _peer_speeds(llama_bench: Path, model: Path) -> tuple[float, float]:
    """Tokens a second, in prefill and in decoding."""
    sizes = ["-p", str(_PROMPT_TOKENS), "-n", str(_REPLY_TOKENS), "-t", str(torch.get_num_threads())]
    command = [str(llama_bench), "-m", str(model), *sizes, "-r", "1", "-o", "json"]
    prefill, decoding = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return prefill["avg_ts"], decoding["avg_ts"]


def _own_speeds(llm: LLM, rng: random.Random) -> tuple[float, float]:
    """The same, on random tokens, as llama-bench has them."""
    prompt = rng.choices(range(len(llm.get_tokenizer())), k=_PROMPT_TOKENS)
    prefill_seconds = time_call(lambda: llm.generate(prompt, SamplingParams(max_tokens=1, speculation=False)))
    [result] = llm.generate(
        prompt[:1], SamplingParams(max_tokens=_REPLY_TOKENS + 1, ignore_eos=True, speculation=False)
    )
    return _PROMPT_TOKENS / prefill_seconds, decode_tokens(result) / decode_seconds(result)


def _verify_cost(llm: LLM) -> float:
    """A step that verifies a draft, over a plain one. The rows have one token, so they wake few experts."""
    prompt = [REPEATED_TOKEN] * 2 * VERIFIED_TOKENS
    return step_seconds(llm, prompt, VERIFIED_TOKENS) / step_seconds(llm, prompt, 1)


def _median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def measure(llama_bench: Path, model: Path, rounds: int) -> None:
    speeds: dict[str, list[tuple[float, float]]] = defaultdict(list)  # of Surefoot and of llama.cpp, in each round
    verify_costs = []
    rng = random.Random(0)
    with LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": VERIFIED_TOKENS - 1}) as llm:
        for _ in tqdm(range(rounds), disable=None):
            peer_prefill, peer_decoding = _peer_speeds(llama_bench, model)
            own_prefill, own_decoding = _own_speeds(llm, rng)
            speeds["prefill"].append((own_prefill, peer_prefill))
            speeds["decoding"].append((own_decoding, peer_decoding))
            verify_costs += [_verify_cost(llm) for _ in range(_VERIFY_REPEATS)]
    print(f"{describe_machine()}; medians of {rounds} rounds")
    for name, pairs in speeds.items():
        own, peer = map(statistics.median, zip(*pairs, strict=True))
        ratios = _median_and_range([ours / theirs for ours, theirs in pairs])
        print(f"{name}: {own:.1f} tok/s against llama-bench's {peer:.1f}, {ratios} times")
    print(f"verifying {VERIFIED_TOKENS} tokens: {_median_and_range(verify_costs)} times a 1-token step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True, help="the program")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        measure(args.llama_bench, args.model, args.rounds)
    except subprocess.CalledProcessError as error:
        parser.exit(1, f"error: llama-bench failed: {error.stderr.decode(errors='replace').strip()[-500:]}\n")
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
