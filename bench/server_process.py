# TEMPORARY ALIAS
from surefoot.bench.common.server_process import ServerProcess, chunks_of

__all__ = ["ServerProcess", "chunks_of"]
