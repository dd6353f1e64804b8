"""Makes a grammar of a user's pattern, or of any regex."""

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import Rules, one_terminal
from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import Regex


def pattern_to_rules(pattern: str) -> Rules:
    try:
        return regex_to_rules(patterns.fullmatch_regex(pattern), "the regex")
    except patterns.InvalidPatternError as error:
        raise GrammarError(f"the regex cannot be read ({error}); correct it") from None
    except patterns.UnsupportedPatternError as error:
        raise GrammarError(f"the regex has {error}, which cannot be enforced; rewrite it without that") from None


def regex_to_rules(regex: Regex, description: str) -> Rules:
    """A grammar of one terminal. `description` names the constraint in an error."""
    if regex.shortest_match is None:
        raise GrammarError(f"no text matches {description}; correct it")
    return one_terminal(regex)
