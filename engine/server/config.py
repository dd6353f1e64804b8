"""The server's options and fixed limits."""

import contextlib
import json
import re
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from surefoot.errors import OptionError
from surefoot.options import Options

MAX_SEQUENCES = 128  # of one request: n times its prompts
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_TOOLS = 128
MAX_MESSAGES = 4096
MAX_WARNINGS = 100
LARGE_BODY_BYTES = 256 << 10  # a larger body may take a second to validate or tokenize, so those take turns
ANY_HOST = "*"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
PLAYGROUND_SCRIPTS = ("playground.js", "api.js", "dom.js", "fields.js")
PUBLIC_PATHS = (
    "/health",
    "/",
    "/playground.css",
    *(f"/{name}" for name in PLAYGROUND_SCRIPTS),
)  # these need no API key
_ORIGIN = re.compile(r"((?P<scheme>[a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?)/?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def host_name(address: str) -> str:
    """The host in a URL or a `Host` header, in lower case and without its port. Empty if there is none."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


class ServerConfig(Options):
    """The options of `surefoot serve`, beside the engine's and the sampling defaults."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes any free one."""
    api_key: str | None = Field(default=None, pattern=r"^[!-~]+$")
    """Require this key, as a bearer token or in x-api-key. The default is SUREFOOT_API_KEY, if that is set."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """Hosts whose web pages may use the server, or * for any. With no API key on loopback, only local pages may."""
    allowed_origins: list[str] = Field(default_factory=list)
    """Origins whose pages may call the server from another site (CORS), such as https://app.example.com, or *."""
    served_model_name: str | None = Field(default=None, min_length=1)
    """The model's name in the API. The default is MODEL."""
    max_queued_requests: int = Field(default=256, ge=0)
    """Sequences that may wait beyond max_num_seqs, before requests get a 429."""
    max_body_bytes: int = Field(default=4 << 20, ge=1)
    """A larger request gets a 413."""
    max_response_logprobs: int = Field(default=4_000_000, ge=1)
    """Most logprobs in one response: replies x tokens x logprobs at each position, those of prompts included."""
    max_stored_responses: int = Field(default=1024, ge=0)
    """Responses kept in memory for previous_response_id; the least recently used go first. 0 keeps none."""
    max_stored_bytes: int = Field(default=64 << 20, ge=1)
    """The most memory for stored responses, each with its conversation."""
    client_timeout_seconds: float = Field(default=60, gt=0, le=86400)
    """Drop a client that takes this long to send its body, or reads nothing for this long."""
    stream_interval_seconds: float = Field(default=0.05, ge=0, le=10)
    """Chunks that come faster than this are sent together. 0 sends each step's output at once."""
    max_step_seconds: float = Field(default=60, gt=0, le=86400)
    """While one step of the engine has taken longer than this, /health and new requests get a 503."""
    drain_seconds: float = Field(default=30, ge=0, le=86400)
    """How long open requests may go on after SIGTERM."""
    replicas: int | None = Field(default=None, ge=1, le=4096)
    """Run this many copies of the engine on Ray Serve."""
    ray_address: str | None = Field(default=None, min_length=1)
    """The Ray cluster for the replicas, as HOST:PORT or auto. The default is to start one on this machine."""

    @field_validator("allowed_hosts")
    @classmethod
    def _as_host_names(cls, hosts: list[str]) -> list[str]:
        """Also takes a host with a port, and a URL."""
        for host in hosts:
            if host != ANY_HOST and not re.fullmatch(r"[\w.:-]+", host_name(host)):
                raise OptionError(f"allowed_hosts cannot hold {host!r}; give names like llm.example.com, or only *")
        return [host_name(host) for host in hosts]

    @field_validator("allowed_origins")
    @classmethod
    def _as_origins(cls, origins: list[str]) -> list[str]:
        """Also takes one JSON list, as vLLM's flag does."""
        if len(origins) == 1 and origins[0].startswith("["):
            with contextlib.suppress(ValueError):
                origins = [str(origin) for origin in json.loads(origins[0])]
        return [_as_browsers_send_it(origin) for origin in origins]


def _as_browsers_send_it(origin: str) -> str:
    """The origin in lower case, with no final slash and no default port."""
    if origin == ANY_HOST:
        return origin
    match = _ORIGIN.fullmatch(origin.lower())
    if match is None:
        raise OptionError(f"allowed_origins cannot hold {origin!r}; give origins like https://app.example.com, or *")
    return match[1].removesuffix(_DEFAULT_PORTS.get(match["scheme"], ""))
