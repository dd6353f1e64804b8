# TEMPORARY ALIAS
from surefoot.engine.inputs.tool_format import HERMES_FORMAT as OWN_FORMAT
from surefoot.engine.inputs.tool_format import detect_call_format as template_format

__all__ = ["OWN_FORMAT", "template_format"]
