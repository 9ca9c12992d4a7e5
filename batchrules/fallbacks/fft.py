"""Fourier transforms."""

from batchrules._core.tables import aten
from batchrules.fallbacks._composites import composites

RULES = composites(
    aten.fft_ihfft2.default,
    aten.fft_ihfftn.default,
    aten.istft.default,
    aten.stft.center,
    aten.stft.default,
)
