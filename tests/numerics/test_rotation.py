import numpy as np

from qdiff.numerics.rotation import Rotation


def test_angles_match_libm_far_into_a_context():
    rotation = Rotation(64, 500_000.0, stretch=2.0, divisors=tuple(np.linspace(1, 8, 32).tolist()))
    frequencies = 500_000.0 ** (-np.arange(32) / 32) / 2 / np.linspace(1, 8, 32)
    for start in (0, 100, 131_000):
        angles = np.arange(start, start + 200)[:, None] * frequencies
        expected = np.hstack([np.cos(angles), np.sin(angles)])
        np.testing.assert_allclose(rotation.angles(start, 200), expected, rtol=0, atol=1e-10)
