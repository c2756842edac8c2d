import numpy as np

from daskgen.kernels import king, packed, sparse


def test_missing_call_sums_across_panels_match_numpy():
    rng = np.random.default_rng(0)
    codes, values = rng.integers(4, size=(2500, 300)), rng.normal(size=(2500, 4))
    codes[:, 0], codes[:, 1] = 3, 0
    block = packed.pack_bits(((codes[..., None] >> [0, 1]) & 1).reshape(2500, -1))
    missing = (codes == 3).T.astype(float)

    out = np.zeros((320, 328))
    sparse.add_missing_products(block, 300, block, np.arange(2500), values, out)
    expected = missing @ np.take_along_axis(values, codes, axis=1)
    np.testing.assert_allclose(out[:300, :300], expected, atol=1e-11)

    counts = np.zeros((300, 640), np.int32)
    king.count_genotypes(*sparse.list_missing_by_sample(block, 300), block, counts)
    np.testing.assert_array_equal(counts[:, 0:600:2], missing @ (codes == 1))
    np.testing.assert_array_equal(counts[:, 1:600:2], missing @ (codes % 2 == 0))
