"""The solver's shortcut for a large matrix of unknowns."""

import numpy as np
import pytest

from rtobs.proofs.dense_unknown import DenseInequality
from rtobs.proofs.quadratic import Inequalities, LinearSignal, Product, _numeric, combination


@pytest.mark.parametrize("same_sides", [True, False])
@pytest.mark.parametrize("others", [0, 2])
def test_the_curvature_is_that_of_the_log_determinant(same_sides, others):
    rng, unknowns = np.random.default_rng(0), Inequalities()
    variables = [LinearSignal.named(str(k)) for k in range(18)]

    def signals(count):
        return [combination(row, variables) for row in rng.normal(size=(count, 18))]

    small, large, left = unknowns.positive(2), unknowns.positive(15), signals(15)
    products = [Product(signals(2), u, signals(2)) for u in (small, unknowns.skew(2))][:others]
    products.append(Product(left, large, left if same_sides else signals(15), -0.5))
    form = _numeric(products, {})
    assert isinstance(form, DenseInequality)
    root = rng.normal(size=(18, 18))
    whitened = [root @ form.linear(unit) @ root.T for unit in np.eye(unknowns.size)]
    flat = np.reshape(whitened, (unknowns.size, -1))[form.gather[0]]
    found = form.curvature((root @ form.basis).T @ (root @ form.basis))
    np.testing.assert_allclose(found, flat @ flat.T, atol=1e-12 * abs(found).max())
