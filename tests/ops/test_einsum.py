import numpy as np
import pytest

from strida import ModelError
from tests.ops.tables import answers, case, check_one_plan, check_refused, table
from tests.support import assert_same, random

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "abc,cde,eb->da": [(2, 3, 4), (4, 5, 6), (6, 3)],
    "ij,kl->ljk": [(2, 3), (4, 5)],
    "...ij, ...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...i->...": [(3, 2, 3)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "bA": [(2, 3)],
    "i,->i": [(3,), ()],
    "ij,jk->ik": [(2, 0), (0, 3)],
    "ab,bc->ca": [(1, 4), (4, 1)],
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_agrees_with_numpy(equation, dtype):
    inputs = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(EQUATIONS[equation])]
    for (y,) in answers("Einsum", *inputs, equation=equation, open_sizes=True):
        assert_same(y, np.einsum(equation, *inputs))


def test_sizes_stay_open():
    check_one_plan(
        "Einsum", [random(2, 3, 4), random(3, 5, 4), random(6, 2, 4)], random(2, 4, 3), equation="bsd,hde->bhse"
    )


@table(*(case("Einsum", random(2, 3), equation=text) for text in ("ijk", "ij,j", "ij->k", "ij->ii", "ii", "i1", "i.j")))
def test_invalid_models_are_refused(op, inputs, options):
    check_refused(ModelError, op, inputs, options)
