"""Rank recordings by the word of their transcript that a pretrained model hears least.

Takes a folder, where each recording has its transcript in a .txt file of the same name or in a
*.trans.txt as in LibriSpeech, or a manifest (CSV, TSV or JSON lines) with a path and a text column.
A row with an offset, a duration, a start or an end is scored on that segment of its file.
Prints a tab-separated table. What it skips goes to stderr.

The worst word finds a wrong word, and says where to listen. The loss finds a transcript that is
wrong throughout. The gradient norm says how hard a recording would pull on the model in training.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from speech_files import Corpus, Entry, Unusable, length_and_rate, read_audio, spell
from speech_manifests import Columns, read_manifest
from speech_segments import UNITS
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import batchrules

COLUMNS = ["rank", "norm", "loss", "file", "transcript", "word", "cost", "start", "end", "heard"]


class Utterance(NamedTuple):
    entry: Entry
    features: Tensor  # (frames, channels)
    samples: int
    frames: int  # of the model's output
    labels: Tensor  # with no word delimiter at the end
    start: float  # in its file, in seconds


class Word(NamedTuple):
    text: str
    cost: float  # how much less likely it is than what the model heard there, in nats
    start: float  # in seconds, from the start of the file
    end: float
    heard: str


class Score(NamedTuple):
    entry: Entry
    worst: Word | None  # None if the loss is not finite
    loss: float
    norm: float | None


class Scorer:
    """A pretrained model, less its convolutional front end, which fine-tuning freezes.

    The front end runs on each recording alone: its group norm would otherwise take in the padding,
    and a score would depend on the other recordings in the chunk.
    """

    def __init__(self, name: str) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type not in ("wav2vec2", "hubert"):
            raise ValueError(f"it is a {config.model_type} model, not wav2vec2 or hubert")
        self.model, report = transformers.AutoModelForCTC.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
        if "lm_head.weight" in report["missing_keys"]:
            raise ValueError("it has no CTC head; name a model fine-tuned for speech recognition")
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.space = tokenizer.word_delimiter_token
        self.vocab = {
            token: label
            for token, label in tokenizer.get_vocab().items()
            if label != config.pad_token_id and label < config.vocab_size
        }
        if self.space not in self.vocab:
            raise ValueError("its vocabulary is not one of letters with a word delimiter")
        self.tokens = {label: token for token, label in self.vocab.items()}
        self.blank = config.pad_token_id
        self.front_end = self.model.base_model.feature_extractor.requires_grad_(False)
        self.model.base_model.feature_extractor = nn.Identity()
        step = math.prod(config.conv_stride)
        if getattr(config, "add_adapter", False):
            step *= config.adapter_stride**config.num_adapter_layers
        self.frame_seconds = step / self.extractor.sampling_rate

    def prepare(self, entry: Entry, start: float = 0, end: float | None = None) -> Utterance:
        labels = torch.tensor(spell(entry.transcript, self.vocab, self.space))
        rate = self.extractor.sampling_rate
        audio = read_audio(entry.path, rate, start, end)
        frames = int(self.model._get_feat_extract_output_lengths(torch.tensor(len(audio))))
        if frames < max(2, len(labels) + (labels[1:] == labels[:-1]).sum()):
            raise Unusable(f"{len(audio) / rate:.2f} s is too short for its transcript")
        values = self.extractor(audio, sampling_rate=rate, return_tensors="pt").input_values
        return Utterance(entry, self.front_end(values)[0].T, len(audio), frames, labels, start)

    def log_probs(self, params: dict[str, Tensor], inputs: dict[str, Tensor]) -> Tensor:
        return functional_call(self.model, params, (), inputs).logits.log_softmax(-1)

    def best_ending(self, log_probs: Tensor, labels: Tensor) -> tuple[float, Tensor]:
        """The loss and the labels, with or without the word delimiter that some models end on."""
        endings = labels, torch.cat([labels, torch.tensor([self.vocab[self.space]])])
        losses = [
            batchrules.ctc_loss(log_probs, y, [len(log_probs)], [len(y)], self.blank, "sum").item()
            for y in endings
        ]
        return min(zip(losses, endings, strict=True), key=lambda pair: pair[0])

    def worst_word(self, log_probs: Tensor, labels: Tensor, start: float = 0) -> Word:
        """A word's cost is what its frames lose by following the transcript and not the model."""
        path, scores = batchrules.forced_align(log_probs, labels, blank=self.blank)
        best, heard = log_probs.max(-1)
        letters = (path != self.blank) & (path != self.vocab[self.space])
        gaps = (path == self.vocab[self.space]).cumsum(0)  # the same for all letters of a word
        spans = [letters.nonzero()[gaps[letters] == gap, 0] for gap in gaps[letters].unique()]
        # The frames between two words go to the nearer, so speech that the text omits counts too.
        cuts = [(a[-1] + b[0] + 1) // 2 for a, b in itertools.pairwise(spans)]
        words = [
            Word(
                self.read(path[begin:end]),
                (best - scores)[begin:end].sum().item(),
                start + span[0].item() * self.frame_seconds,
                start + (span[-1].item() + 1) * self.frame_seconds,
                self.read(heard[begin:end]),
            )
            for span, (begin, end) in zip(spans, itertools.pairwise([0, *cuts, None]), strict=True)
        ]
        return max(words, key=lambda word: word.cost)

    def read(self, path: Tensor) -> str:
        text = "".join(self.tokens.get(label, "") for label in path.unique_consecutive().tolist())
        return " ".join(text.replace(self.space, " ").split())

    def norms(self, inputs: dict[str, Tensor], frames: list[int], labels: list[Tensor]) -> Tensor:
        def loss(params: dict[str, Tensor], example: dict[str, Tensor], *rest: Tensor) -> Tensor:
            log_probs = self.log_probs(params, {name: x[None] for name, x in example.items()})
            return batchrules.ctc_loss(log_probs[0], *rest, self.blank, "sum")

        targets = pad_sequence(labels, batch_first=True)
        lengths = torch.tensor(frames), torch.tensor(list(map(len, labels)))
        params = dict(self.model.named_parameters())
        return batchrules.grad_norms(loss)(params, inputs, targets, *lengths)

    def score(self, chunk: list[Utterance], with_norm: bool) -> list[Score]:
        entries, features, samples, frames, labels, starts = zip(*chunk, strict=True)
        inputs = {
            "input_values": pad_sequence(features, batch_first=True).mT,
            "attention_mask": (torch.arange(max(samples)) < torch.tensor(samples)[:, None]).long(),
        }
        with torch.no_grad():
            padded = self.log_probs({}, inputs)
        rows = [row[:count] for row, count in zip(padded, frames, strict=True)]
        losses, labels = zip(*map(self.best_ending, rows, labels), strict=True)
        norms = self.norms(inputs, frames, labels).tolist() if with_norm else [None] * len(chunk)
        words = [
            self.worst_word(row, y, start) if math.isfinite(loss) else None
            for row, y, start, loss in zip(rows, labels, starts, losses, strict=True)
        ]
        return list(map(Score, entries, words, losses, norms))


@contextlib.contextmanager
def skipping(entry: Entry, skip: Callable[[Entry, object], None]) -> Iterator[None]:
    """Whatever goes wrong with one recording, the others are still ranked."""
    try:
        yield
    except (Unusable, ValueError) as reason:
        skip(entry, reason)
    except Exception as error:
        skip(entry, f"{type(error).__name__}: {error}")


def rank(
    entries: list[Entry],
    scorer: Scorer,
    chunk_size: int,
    max_seconds: float,
    with_norm: bool,
    skip: Callable[[Entry, object], None],
) -> list[Score]:
    """The scores of the usable recordings, worst word first. `skip` hears of the others."""
    usable, measure = [], functools.cache(length_and_rate)
    rows_of_file = Counter(entry.path for entry in entries)
    for entry in entries:
        with skipping(entry, skip):
            if entry.path:
                length, rate = measure(entry.path)
                start, end = entry.segment.locate(length, rate)
                if (seconds := (end or length) - start) > max_seconds:
                    raise Unusable(f"{seconds:.0f} s is over --max-seconds {max_seconds:g}")
            if entry.fault:
                raise Unusable(entry.fault)
            # In order of length, a chunk has little padding. But a file is decoded only once.
            order = str(entry.path) if rows_of_file[entry.path] > 1 else "", seconds
            usable.append((order, entry, start, end))
    usable.sort(key=lambda each: each[0])

    def utterances() -> Iterator[Utterance]:
        for _, entry, start, end in tqdm(usable, desc="Scoring", unit="recording"):
            with skipping(entry, skip):
                yield scorer.prepare(entry, start, end)

    def scored(chunk: list[Utterance]) -> list[Score]:
        if len(chunk) == 1:
            with skipping(chunk[0].entry, skip):
                return scorer.score(chunk, with_norm)
            return []
        with contextlib.suppress(Exception):  # each is then tried alone
            return scorer.score(chunk, with_norm)
        return [score for utterance in chunk for score in scored([utterance])]

    config = scorer.model.config
    if getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False):
        chunk_size = 1  # these layers would read the padding
    scores, pending = [], utterances()
    while chunk := list(itertools.islice(pending, chunk_size)):
        for score in scored(chunk):
            if math.isfinite(score.loss + (score.norm or 0)):
                scores.append(score)
            else:
                skip(score.entry, "its loss or its gradient is not finite")
    return sorted(scores, key=lambda score: (score.worst.cost, score.loss), reverse=True)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does, but not after an apostrophe."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_table(scores: list[Score]) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # for what its encoding lacks
    table = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    table.writerow(COLUMNS)
    for place, (entry, word, loss, norm) in enumerate(scores, 1):
        sizes = "" if norm is None else f"{norm:.4g}", f"{loss:.4g}"
        texts = map(as_text, (entry.name, entry.transcript, word.text))
        numbers = f"{word.cost:.4g}", f"{word.start:.2f}", f"{word.end:.2f}"
        table.writerow([place, *sizes, *texts, *numbers, as_text(word.heard)])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a folder, searched with its subfolders, or a manifest")
    add(
        "--model",
        default="facebook/wav2vec2-base-960h",
        help="name on the Hugging Face Hub, or folder, of a wav2vec2 or HuBERT CTC model",
    )
    add("--chunk-size", type=int, default=4, help="recordings in memory at once")
    add("--max-seconds", type=float, default=40, help="skip longer recordings")
    add("--no-norm", action="store_true", help="skip the gradient norm, which is most of the time")
    add("--path-column", help="of the manifest, if its name is not a usual one")
    add("--text-column", help="likewise")
    add("--audio-folder", type=Path, help="where the manifest's paths start; by default beside it")
    add(
        "--time-unit",
        choices=UNITS,
        help="of the manifest's times, if they name none; s by default",
    )
    add("--whole-files", action="store_true", help="ignore the manifest's times")
    return parser


def read_entries(args: argparse.Namespace) -> list[Entry]:
    if args.source.is_dir():
        corpus = Corpus(args.source)
        if not corpus.recordings:
            raise Unusable("there is no audio file under it")
        return corpus.entries()
    columns = Columns(args.path_column, args.text_column, args.time_unit, args.whole_files)
    return read_manifest(args.source, columns, args.audio_folder)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if not args.source.exists():
        parser.error(f"{args.source} is not a folder or a manifest")
    for option in "path_column", "text_column", "audio_folder", "time_unit", "whole_files":
        if args.source.is_dir() and getattr(args, option):
            parser.error(f"--{option.replace('_', '-')} is for a manifest")
    if args.chunk_size < 1 or not args.max_seconds > 0:
        parser.error("--chunk-size and --max-seconds must be positive")
    try:
        entries = read_entries(args)
    except Unusable as reason:
        sys.exit(f"Cannot use {args.source}: {reason}.")

    transformers.logging.set_verbosity_error()
    try:
        scorer = Scorer(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use the model {args.model}: {error}")

    def skip(entry: Entry, reason: object) -> None:
        line = f" (line {entry.line})" if entry.line else ""
        tqdm.write(f"Skipped {entry.name}: {reason}{line}", file=sys.stderr)

    scores = rank(entries, scorer, args.chunk_size, args.max_seconds, not args.no_norm, skip)
    if not scores:
        sys.exit(f"No recording of {args.source} could be used.")
    write_table(scores)
    print(f"Ranked {len(scores)} of {len(entries)} recordings.", file=sys.stderr)


if __name__ == "__main__":
    main()
