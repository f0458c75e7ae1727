"""AdaRHD-CG on matrix similarity in eager PyTorch with Geoopt, written as research code is.

It is the algorithm of `rbo.adarhd`, with the same step rule, tolerances, caps and retractions.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import geoopt
import torch
from numpy.typing import NDArray
from torch import Tensor

from experiments.similarity_problem import RIDGE, Instance

STIEFEL, SPD = geoopt.EuclideanStiefel(), geoopt.SymmetricPositiveDefinite()


def upper(w: Tensor, m: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return -(m * (w @ (y.T @ x))).sum()


def lower(w: Tensor, m: Tensor, x: Tensor, y: Tensor) -> Tensor:
    b = w @ (y.T @ y) @ w.T + RIDGE * torch.eye(len(w))
    return (m * (x.T @ x)).sum() + (torch.linalg.inv(m) * b).sum()


def _sym(a: Tensor) -> Tensor:
    return (a + a.T) / 2


def _descend_lower(w: Tensor, m: Tensor, data: tuple, b: float, tol: float, cap: int) -> Tensor:
    for step in range(cap + 1):
        m = m.detach().requires_grad_()
        (euclidean,) = torch.autograd.grad(lower(w, m, *data), m)
        m = m.detach()
        gradient = SPD.egrad2rgrad(m, euclidean)
        norm = math.sqrt(SPD.inner(m, gradient))
        if step == cap or (step > 0 and norm <= tol):
            break
        b = math.hypot(b, norm)
        m = SPD.retr(m, -gradient / b)
    return m


def _cg(hessian: Callable[[Tensor], Tensor], m: Tensor, u: Tensor, accuracy: float) -> Tensor:
    v, residual, direction = torch.zeros_like(u), u, u
    squared = SPD.inner(m, u)
    size = math.sqrt(squared)
    tol = max(min(0.1 * accuracy, 0.03 * size), torch.finfo(u.dtype).eps * size)
    for _ in range(50):
        if squared <= tol**2:
            break
        product = hessian(direction)
        alpha = squared / SPD.inner(m, direction, product)
        v, residual = v + alpha * direction, residual - alpha * product
        squared, last = SPD.inner(m, residual), squared
        direction = residual + squared / last * direction
    return v


def _hypergradient(w: Tensor, m: Tensor, data: tuple, accuracy: float) -> Tensor:
    w_var, m_var = w.clone().requires_grad_(), m.clone().requires_grad_()
    f_w, f_m = torch.autograd.grad(upper(w_var, m_var, *data), (w_var, m_var))
    (g_m,) = torch.autograd.grad(lower(w_var, m_var, *data), m_var, create_graph=True)

    def hessian(v: Tensor) -> Tensor:
        (change,) = torch.autograd.grad(g_m, m_var, v, retain_graph=True)
        return m @ _sym(change) @ m + _sym(v @ _sym(g_m.detach()) @ m)

    v = _cg(hessian, m, SPD.egrad2rgrad(m, f_m), accuracy)
    (cross,) = torch.autograd.grad(g_m, w_var, v)
    return STIEFEL.egrad2rgrad(w, f_w - cross)


def adarhd(instance: Instance, learning_rate: float) -> Iterator[NDArray]:
    """W after each outer step."""
    w, m, *data = (torch.from_numpy(a) for a in instance)
    a, norm, slack = 1 / learning_rate, 0.0, 1.0
    for step in itertools.count():
        cap = min(50 * (1 + step // 5), 500)
        m = _descend_lower(w, m, tuple(data), 1 / learning_rate, min(0.01, slack * norm), cap)
        gradient = _hypergradient(w, m, tuple(data), slack * norm)
        norm, previous = float(gradient.norm()), norm
        slack = min(max(slack * (0.8 if norm >= previous > 0 else 1.02), 1e-3), 1)
        a = math.hypot(a, norm)
        w = STIEFEL.retr(w, -gradient / a)
        yield w.numpy()
