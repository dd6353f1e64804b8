# TEMPORARY ALIAS
from surefoot.bench.common.files import BUILT_IN_WORKLOAD

__all__ = ["BUILT_IN_WORKLOAD"]
