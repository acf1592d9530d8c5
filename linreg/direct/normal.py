"""The quick rungs: one Gram pass, its Cholesky factor, and corrections if they are needed."""

import functools
from typing import NamedTuple

from linreg.backends import Array, Backend, Frame, Gram, compiled
from linreg.direct.cholesky import factor_gram, gram_roundoff, in_range, solve_error
from linreg.direct.factor import newton_step
from linreg.direct.refine import Draft, conclude, is_polished, refine, refine_plain
from linreg.problem import CHOLESKY, Problem, Solution, anchored, in_user_units


class Summary(NamedTuple):
    """The first pass, which problems that differ only in their penalty can share."""

    frame: Frame
    gram: Gram


@compiled
def summarise(backend: Backend, problem: Problem) -> Summary:
    frame = anchored(backend, problem)
    return Summary(frame, backend.gram(problem.rows, frame))


@compiled
def _first_draft(
    backend: Backend, problem: Problem, passes: Array, summary: Summary | None, *, single: bool
) -> tuple[Solution, Draft, Array]:
    """The solution, its draft, and whether it needs refining and can be refined."""
    xp = backend.xp
    if summary is None:
        frame = anchored(backend, problem)
        gram = backend.gram(problem.rows, frame, single=single)
    else:
        frame, gram = summary
    roundoff = gram_roundoff(backend, problem, single=single)
    factor, trusted = factor_gram(backend, problem, frame, gram.zz, roundoff)
    if frame.units is None:
        squares = backend.diagonal(gram.zz)
        trusted = trusted & in_range(backend, squares, gram.zy[..., :1], gram.yy, single=single)
    theta = newton_step(backend, factor, gram.zy)
    draft = Draft(frame, factor, theta, xp.sqrt(backend.number(gram.yy)), CHOLESKY, 0.0, passes + 1)
    error = backend.where(trusted, solve_error(backend, factor, theta, draft.y_norms), xp.inf)
    theta = in_user_units(backend, frame, theta)
    bound = problem.tol.aim / (200 if is_polished(problem) else 1)
    solution = conclude(backend, draft, theta, error, bound)
    return solution, draft, trusted & (solution.status != 0)


def normal_equations(
    backend: Backend, problem: Problem, passes: Array, summary: Summary | None = None
) -> Solution:
    solution, draft, refinable = _first_draft(backend, problem, passes, summary, single=False)
    return backend.revise(refinable, solution, functools.partial(refine, backend), problem, draft)


def suits_single(backend: Backend, problem: Problem) -> bool:
    """A sample, where one is cheap, spares ill-conditioned columns a float32 pass in vain."""
    if not backend.prefers_single(problem.rows):
        return False
    if (sample := backend.trial_rows(problem.rows)) is None:
        return True
    penalty = None if problem.penalty is None else problem.penalty * (sample.n / problem.rows.n)
    frame, gram = summarise(backend, problem._replace(rows=sample))
    roundoff = gram_roundoff(backend, problem, single=True)
    _, trusted = factor_gram(backend, problem._replace(penalty=penalty), frame, gram.zz, roundoff)
    return backend.any_of(trusted)


def mixed_precision(backend: Backend, problem: Problem) -> Solution:
    solution, draft, refinable = _first_draft(backend, problem, 0.0, None, single=True)
    return backend.revise(
        refinable, solution, lambda *arguments: refine_plain(backend, *arguments)[0], problem, draft
    )
