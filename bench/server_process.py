# TEMPORARY ALIAS
from surefoot.bench.common.http_client import parse_stream as chunks_of
from surefoot.bench.common.server_process import ServerProcess

__all__ = ["ServerProcess", "chunks_of"]
