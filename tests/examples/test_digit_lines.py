import torch
from digit_lines import BLANK, Reader, make_lines


def test_lines_are_ragged_and_padded():
    lines = make_lines(50)
    assert set(lines.lengths.tolist()) == set(range(3, 9))
    assert [len(text) for text in lines.transcripts()] == lines.lengths.tolist()
    for image, width in zip(lines.images, lines.widths, strict=True):
        assert image[:, width - 8 : width].any()
        assert not image[:, width:].any()


def test_held_out_lines_share_no_digit_image_with_the_rest():
    def last_digits(lines):
        pairs = zip(lines.images, lines.widths, strict=True)
        return {tuple(image[:, width - 8 : width].flatten().tolist()) for image, width in pairs}

    assert not last_digits(make_lines(500)) & last_digits(make_lines(500, held_out=True))


def test_reading_merges_repeats_drops_blanks_and_stops_at_the_padding():
    reader = Reader()
    reader.forward = lambda images: torch.eye(11)[torch.tensor([[4, 4, BLANK, 4, 0, 7]])]
    assert reader.read(make_lines(1)._replace(widths=torch.tensor([10]))) == ["440"]
