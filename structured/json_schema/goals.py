"""The goals that `normal_form` expands, and the alternatives into which `anyOf`, `oneOf` and `if` split a goal."""

import math
from itertools import combinations
from typing import NamedTuple

from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.keywords import UNEVALUATED
from surefoot.structured.json_schema.predicates import EvaluationPath, Polarity

DETACHED = math.inf
"""Starts a path that lies under no other, so that the `unevaluated` keywords do not see what its schema evaluates."""

_MAX_BRANCHES_FOR_SUBSETS = 4


class Goal(NamedTuple):
    """A requirement on the current instance, with the path by which it was reached."""

    subschema: Subschema
    polarity: Polarity
    path: EvaluationPath

    def subgoal(self, subschema: Subschema, keyword: str, branch: int = 0) -> "Goal":
        """The goal for a subschema that one of this goal's keywords applies to the same instance."""
        path = (*self.path, list(self.subschema.contents).index(keyword), branch)
        if not self.subschema.draft_has(keyword):  # another draft's keyword evaluates nothing
            path = (DETACHED, *path)
        return Goal(subschema, self.polarity, path)

    def must_fail(self) -> "Goal":
        return self._replace(polarity=Polarity.INVALID)


def branch_alternatives(goal: Goal, keyword: str) -> list[list[Goal]]:
    """The ways to satisfy `anyOf` or `oneOf`. Each is a list of goals that must all be met."""
    branches = [goal.subgoal(branch, keyword, index) for index, branch in enumerate(goal.subschema.children(keyword))]
    if keyword == "oneOf" and not _is_one_of_distinct_constants(goal.subschema):
        return [[branch, *(other.must_fail() for other in branches if other is not branch)] for branch in branches]
    if keyword == "anyOf" and _tracks_evaluation(goal) and len(branches) <= _MAX_BRANCHES_FOR_SUBSETS:
        # Branches that hold together evaluate more than each does alone.
        return [list(subset) for size in range(1, len(branches) + 1) for subset in combinations(branches, size)]
    return [[branch] for branch in branches]


def conditional_alternatives(goal: Goal) -> list[list[Goal]]:
    """The ways to satisfy `if`: the condition with `then`, or its negation with `else`."""
    subschema = goal.subschema
    if not ("then" in subschema.contents or "else" in subschema.contents or _tracks_evaluation(goal)):
        return [[]]

    def outcome(keyword: str) -> list[Goal]:
        return [goal.subgoal(subschema.child(keyword), keyword)] if keyword in subschema.contents else []

    condition = goal.subgoal(subschema.child("if"), "if")._replace(polarity=Polarity.VALID)
    return [[condition, *outcome("then")], [condition.must_fail(), *outcome("else")]]


def _tracks_evaluation(goal: Goal) -> bool:
    return goal.subschema.document.may_use(*UNEVALUATED)


def _is_one_of_distinct_constants(subschema: Subschema) -> bool:
    """Schemas document an enum as a `oneOf` of constants. It can be long, and needs no proof for each pair."""
    branches = subschema.contents["oneOf"]
    constants = [branch.get("const") for branch in branches if isinstance(branch, dict) and "$ref" not in branch]
    distinct = {constant for constant in constants if isinstance(constant, str | int)}
    return subschema.draft_has("const") and len(distinct) == len(branches)
