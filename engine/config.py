"""The engine's options."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from surefoot.engine.chat_template_option import read_chat_template
from surefoot.engine.inputs.known_formats import CALL_FORMATS, REASONING_FORMATS
from surefoot.engine.vllm.options import VLLM_OPTIONS, ignore_vllm_options
from surefoot.errors import OptionError
from surefoot.options import Options
from surefoot.sampling.generation_config import read_generation_config, sampling_options
from surefoot.sampling.params import LogprobsMode
from surefoot.spec_decode.config import SpeculativeConfig
from surefoot.structured.constraint import MAX_COMPILE_SECONDS

_GPU_STEP_TOKENS = 2048


class EngineConfig(Options):
    """The keyword arguments of `LLM`."""

    speculative_config: SpeculativeConfig | None = Field(default_factory=SpeculativeConfig)
    """auto, off, or a mapping with method, model and num_speculative_tokens."""
    tokenizer: str | Path | None = None
    """A folder, hub name or GGUF file whose tokenizer and chat template to use in place of the model's own."""
    chat_template: str | Path | None = None
    """A Jinja template, or its file, to use in place of the model's chat template."""
    generation_config: str | Path = "off"
    """Where sampling defaults come from: auto for the model's generation_config.json, a path, or off (also vllm)."""
    override_generation_config: dict[str, Any] = Field(default_factory=dict)
    """Sampling defaults that go over those of generation_config, such as {"temperature": 0.5}."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto is the GPU if torch finds one."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of weights and KV cache. auto keeps the checkpoint's. Quantized weights stay as they are."""
    quantization: Literal["int8"] | None = None
    """Round a model's float weights to 8 bits as they load. That is faster, and changes its replies a little."""
    kernels: Literal["auto", "avx512", "avx512bf16", "avx2", "neon", "portable", "triton", "reference"] = "auto"
    """Which implementation of the ops to run. auto is the fastest for the device, but not avx512bf16, which rounds."""
    tensor_parallel_size: int = Field(default=1, ge=1, le=256)
    """Split the model's layers over this many GPUs, or on a CPU over this many processes."""
    batch_invariant: bool = False
    """On a GPU, make a seeded reply independent of the batch, at some cost in speed. On a CPU it always is."""
    enforce_eager: bool = False
    """Capture no CUDA graphs."""
    async_scheduling: bool | None = None
    """Launch each step before the last one's results are read. The default is yes on a GPU."""
    num_threads: int | None = Field(default=None, ge=1, le=1024)
    """CPU threads, for torch as a whole. The default is torch's, within any CPU quota of the container."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Allow a model's own code to run."""
    allow_control_tokens: bool = False
    """Read control tokens in a chat's text, such as <|im_end|>, as real ones. Any message can then forge a turn."""
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as enable_thinking. A request's chat_template_kwargs override them."""
    tool_call_parser: str = "auto"
    """The format of tool calls. auto learns it from the chat template; see docs/tools.md."""
    reasoning_parser: str | None = None
    """Take each chat reply's thinking apart from its answer, as reasoning_end="auto" does: auto, or vLLM's names."""
    max_model_len: int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its reply together. The default is the model's context."""
    max_num_seqs: int = Field(default=64, ge=1, le=4096)
    """Most sequences in progress at once."""
    max_num_batched_tokens: int = Field(default=512, ge=1)
    """Most tokens in one step: chunked prefill, decoding and draft tokens together. On a GPU the default is 2048."""
    pace_streams: bool = True
    """On a CPU, slow other requests' prompts, drafts and compiles so that a streamed reply keeps its pace."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of a prefix that an earlier request had."""
    kv_cache_memory_bytes: int | None = Field(default=None, ge=1)
    """The size of the KV cache. The default comes from free memory."""
    num_kv_blocks: int | None = Field(default=None, ge=1)
    """The size of the KV cache in blocks of 16 tokens."""
    max_state_snapshots: int | None = Field(default=None, ge=0, le=1 << 16)
    """Most snapshots of a recurrent state that the prefix cache keeps. The default is three for each slot."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of the GPU's memory to use; the KV cache gets what is left of it. The default is 0.9."""
    max_logprobs: int = Field(default=20, ge=-1)
    """Most logprobs that a request may ask for at each position; -1 is no limit."""
    max_compile_seconds: float = Field(default=MAX_COMPILE_SECONDS, gt=0, le=3600)
    """A constraint that takes longer to compile is refused."""
    max_mask_seconds: float = Field(default=5.0, gt=0, le=3600)
    """A reply fails if one of its grammar's masks takes longer."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """The logprobs_mode of requests that set none."""

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Keywords of `SamplingParams` for what a request leaves unset. The model's are included once it is open."""
        return sampling_options(self.override_generation_config) if self.override_generation_config else {}

    def with_device_defaults(self, is_gpu: bool) -> Self:
        """Fills in the options whose defaults depend on the device."""
        defaults: dict[str, object] = {}
        if self.async_scheduling is None:
            defaults["async_scheduling"] = is_gpu
        if is_gpu and "max_num_batched_tokens" not in self.model_fields_set:
            defaults["max_num_batched_tokens"] = _GPU_STEP_TOKENS
        return self.model_copy(update=defaults)

    @classmethod
    def _without_foreign_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        foreign = {name: options[name] for name in options if name in VLLM_OPTIONS and name not in cls.model_fields}
        ignore_vllm_options(foreign)
        return {name: value for name, value in options.items() if name not in foreign}

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _parse_speculative_config(cls, value: Any) -> Any:
        if value is None or value is False or value == "off":  # some YAML readers make a bare `off` false
            return None
        if value == "auto":
            return SpeculativeConfig()
        if isinstance(value, dict):
            return SpeculativeConfig(**{str(key): entry for key, entry in value.items()})
        if not isinstance(value, SpeculativeConfig):
            raise OptionError(
                f'speculative_config cannot be {value!r}; give auto, off or a mapping like {{"method": "ngram"}}'
            )
        return value

    @field_validator("chat_template")
    @classmethod
    def _read_chat_template(cls, source: str | Path | None) -> str | None:
        """A file is read at once, so that a replica on another machine does not need it."""
        return None if source is None else read_chat_template(source)

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _check_format_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        known = CALL_FORMATS if info.field_name == "tool_call_parser" else REASONING_FORMATS
        if name not in (None, "auto", *known):
            raise OptionError(
                f"{info.field_name} cannot be {name!r}; give auto, which learns the format from the chat template, "
                f"or one of {', '.join(sorted(known))}"
            )
        return name

    @field_validator("generation_config", mode="before")
    @classmethod
    def _check_generation_config(cls, value: object) -> object:
        """A path is tried at once, and made absolute, as a replica may have another working directory."""
        if value is None or value is False or value in ("off", "vllm"):
            return "off"
        if value == "auto":
            return value
        if not isinstance(value, str | Path) or not Path(value).expanduser().exists():
            raise OptionError(
                f"generation_config cannot be {str(value)!r}; give auto, off, or a folder or file that exists"
            )
        path = Path(value).expanduser().absolute()
        read_generation_config(path)
        return path

    @field_validator("override_generation_config")
    @classmethod
    def _check_sampling_defaults(cls, entries: dict[str, Any]) -> dict[str, Any]:
        try:
            sampling_options(entries)
        except OptionError as error:
            raise OptionError(f"in override_generation_config, {error}") from None
        return entries

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _accept_auto_length(cls, value: object) -> object:
        """vLLM's auto and -1 ask for the longest that fits, which is the default."""
        return None if value in ("auto", -1, "-1") else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _refuse_other_quantization(cls, value: object) -> object:
        """In vLLM the option also names the format of a checkpoint that is quantized already."""
        if value not in (None, "int8"):
            raise OptionError(
                f"quantization cannot be {value!r}: it should be 'int8'; leave it out for a model that is quantized "
                "already, whose format is told from its files"
            )
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _normalize_dtype(cls, value: object) -> str:
        """Also takes a `torch.dtype`, and vLLM's names half and float."""
        name = str(value).removeprefix("torch.")
        return {"half": "float16", "float": "float32"}.get(name, name)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        num_draft_tokens = self.speculative_config and self.speculative_config.num_speculative_tokens
        if num_draft_tokens and num_draft_tokens >= self.max_num_batched_tokens:
            raise OptionError(
                f"{num_draft_tokens} draft tokens and one more do not fit in one step; raise max_num_batched_tokens"
            )
        cache_options = ("kv_cache_memory_bytes", "num_kv_blocks", "gpu_memory_utilization")
        given = [name for name in cache_options if getattr(self, name)]
        if len(given) > 1:
            raise OptionError(f"{given[0]} and {given[1]} both size the cache; give one")
        return self
