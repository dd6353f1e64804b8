# TEMPORARY ALIAS: this whole module.
from surefoot.structured.tools.compiled import CompiledTools
from surefoot.structured.tools.tool_set import ToolSet as Toolbox

__all__ = ["CompiledTools", "Toolbox"]
