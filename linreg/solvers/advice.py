"""What to tell the user about an iteration that fell short."""

from linreg.backends import Array, Backend
from linreg.problem import Solution
from linreg.solvers import spectrum
from linreg.solvers.prepare import Plan
from linreg.solvers.protocol import Solver
from linreg.status import Status


def advise(
    backend: Backend, solver: Solver, plan: Plan, solution: Solution, status: Status
) -> str | None:
    xp, aim = backend.xp, plan.setup.problem.tol.aim
    members = solution.status == float(status)
    if not xp.any(members):  # it concerns another part of the fit, or the result's dtype
        return "The coefficients overflow their dtype." if status == Status.INACCURATE else None

    def worst(values: Array) -> float:
        return float(xp.max(xp.where(members, values, 0.0)))

    if status == Status.DIVERGED:
        message = f"{solver.name} diverged, and the coefficients are NaN."
        if not solver.needs_smoothness:
            return f"{message} Lower its learning_rate, or leave it to the default."
        smoothness = worst(spectrum.largest(backend, plan.setup, plan.zz))
        return (
            f"{message} Full-batch descent is safe at learning_rate={1 / smoothness:.3g} and "
            f"diverges above {2 / smoothness:.3g}; the default finds a safe rate from the data."
        )
    if status == Status.INACCURATE:
        return (
            f"{solver.name} can get no nearer than an estimated error of "
            f"{worst(solution.error):.1e}. "
            "Use a direct solver, or a ridge penalty."
        )
    if aim == 0:
        return None
    return (
        f"{solver.name} stopped after {worst(solution.n_iter):.0f} steps, with an estimated error "
        f"of {worst(solution.error):.1e} against tol={aim:g}. Raise max_iter, or change solver."
    )
