import pytest
import torch

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize("suffix", ["", "2", "n"])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_a_transform_matches_the_loop(name, suffix):
    dtype = torch.float64 if name in ("rfft", "ihfft") else torch.complex128
    fn = getattr(torch.fft, name + suffix)
    size = (2, 6) if suffix else 6  # crops one dim and pads another
    assert_vmap_matches_loop(lambda x: fn(x, size, norm="ortho"), torch.randn(3, 4, dtype=dtype))


@pytest.mark.parametrize("shape", [(20,), (2, 20)])
@pytest.mark.parametrize("center", [False, True])
def test_short_time_transforms_match_the_loop(shape, center):
    signal, window = torch.randn(shape).double(), torch.rand(8).double() + 0.5
    stft = lambda x, w: torch.stft(x, 8, 3, window=w, center=center, return_complex=True)
    assert_vmap_matches_loop(stft, signal, window)
    istft = lambda x, w=window: torch.istft(x, 8, 3, window=w, center=center)
    assert_vmap_matches_loop(istft, stft(signal, window))


def test_istft_undoes_stft_with_a_window_for_each_example(no_fallback):
    def round_trip(x, window):
        spectrum = torch.stft(x, 8, 4, window=window, return_complex=True)
        return torch.istft(spectrum, 8, 4, window=window)

    signals, windows = torch.randn(3, 20), torch.rand(3, 8) + 0.5
    torch.testing.assert_close(torch.vmap(round_trip)(signals, windows), signals)
