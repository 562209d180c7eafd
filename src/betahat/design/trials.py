"""The response cbind(successes, failures), which stands for successes with trials=."""

from dataclasses import replace

from betahat.base.errors import FormulaError
from betahat.design.census import Roles
from betahat.formula import Call, Expr, bind


def is_pair(response: Expr) -> bool:
    """Whether a response gives successes and failures."""
    return isinstance(response, Call) and response.function == "cbind"


def with_trials(response: Expr, roles: Roles) -> Roles:
    """Make the sum of successes and failures the number of trials, if the response gives them."""
    if roles.paired or not is_pair(response):
        return roles
    if roles.trials is not None:
        raise FormulaError(f"{response.text} already gives the trials. Leave out trials=.")
    assert isinstance(response, Call)
    return replace(
        roles, trials=Call("I", (Call("+", bind(response).operands),)).source, paired=True
    )


def refuse_pair(response: Expr) -> None:
    """Refuse successes and failures, for a model that takes no trials."""
    if is_pair(response):
        raise FormulaError(
            f"{response.text} gives successes and failures, which only logit and the binomial "
            "families of glm take. To model several responses, fit one at a time."
        )
