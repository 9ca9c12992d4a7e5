"""Rank a folder of recordings by gradient norm under a pretrained model: wrong transcripts first.

Takes WAV or FLAC files, each with its transcript in a .txt file of the same name, or in a
*.trans.txt as in LibriSpeech. Prints a tab-separated table. Files that it skips go to stderr.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from speech_files import Corpus, Unusable, duration, read_audio, spell
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import batchrules


class Utterance(NamedTuple):
    path: Path
    transcript: str
    features: Tensor  # (frames, channels)
    attention_mask: Tensor  # (samples,)
    labels: Tensor


class Score(NamedTuple):
    norm: float
    loss: float
    path: Path
    transcript: str


class Scorer:
    """A pretrained model, less its convolutional front end, which fine-tuning freezes.

    The front end runs on each recording alone: its group norm would otherwise take in the padding,
    and a score would depend on the other recordings in the chunk.
    """

    def __init__(self, name: str) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type not in ("wav2vec2", "hubert"):
            raise ValueError(f"it is a {config.model_type} model, not wav2vec2 or hubert")
        config.update({"ctc_loss_reduction": "sum", "ctc_zero_infinity": False})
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
        self.front_end = self.model.base_model.feature_extractor.requires_grad_(False)
        self.model.base_model.feature_extractor = nn.Identity()

    def prepare(self, path: Path, transcript: str) -> Utterance:
        labels = torch.tensor(spell(transcript, self.vocab, self.space))
        rate = self.extractor.sampling_rate
        audio = read_audio(path, rate)
        frames = self.model._get_feat_extract_output_lengths(torch.tensor(len(audio)))
        if frames < max(2, len(labels) + (labels[1:] == labels[:-1]).sum()):
            raise Unusable(f"{len(audio) / rate:.2f} s is too short for its transcript")
        values = self.extractor(audio, sampling_rate=rate, return_tensors="pt").input_values
        mask = torch.ones(len(audio), dtype=torch.long)
        return Utterance(path, transcript, self.front_end(values)[0].T, mask, labels)

    def loss(self, params: dict[str, Tensor], example: dict[str, Tensor]) -> Tensor:
        inputs = {name: value[None] for name, value in example.items()}
        return functional_call(self.model, params, (), inputs).loss

    def score(self, chunk: list[Utterance]) -> list[Score]:
        paths, transcripts, features, masks, labels = zip(*chunk, strict=True)
        batch = {
            "input_values": pad_sequence(features, batch_first=True).mT,
            "attention_mask": pad_sequence(masks, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
        }
        measure = batchrules.clipped_grad(self.loss, max_norm=math.inf)
        _, norms, losses = measure(dict(self.model.named_parameters()), batch)
        return list(map(Score, norms.tolist(), losses.tolist(), paths, transcripts))


def rank(
    corpus: Corpus,
    scorer: Scorer,
    chunk_size: int,
    max_seconds: float,
    skip: Callable[[Path, object], None],
) -> list[Score]:
    """The scores of the usable recordings, largest norm first. `skip` hears of the others."""
    usable = []
    for path in corpus.recordings:
        try:
            if (seconds := duration(path)) > max_seconds:
                raise Unusable(f"{seconds:.0f} s is over --max-seconds {max_seconds:g}")
            usable.append((seconds, path, corpus.transcript(path)))
        except Unusable as reason:
            skip(path, reason)

    def utterances() -> Iterator[Utterance]:
        # In order of length, so that a chunk has little padding.
        for _, path, transcript in tqdm(sorted(usable), desc="Gradients", unit="recording"):
            try:
                yield scorer.prepare(path, transcript)
            except Unusable as reason:
                skip(path, reason)

    config = scorer.model.config
    if getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False):
        chunk_size = 1  # these layers would read the padding
    scores, pending = [], utterances()
    while chunk := list(itertools.islice(pending, chunk_size)):
        for score in scorer.score(chunk):
            if math.isfinite(score.norm):
                scores.append(score)
            else:
                skip(score.path, "its gradient is not finite")
    return sorted(scores, reverse=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched with its subfolders")
    parser.add_argument(
        "--model",
        default="facebook/wav2vec2-base-960h",
        help="name on the Hugging Face Hub, or folder, of a wav2vec2 or HuBERT CTC model",
    )
    parser.add_argument("--chunk-size", type=int, default=4, help="recordings in memory at once")
    parser.add_argument("--max-seconds", type=float, default=40, help="skip longer recordings")
    args = parser.parse_args(argv)
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if args.chunk_size < 1 or not args.max_seconds > 0:
        parser.error("--chunk-size and --max-seconds must be positive")
    corpus = Corpus(args.folder)
    if not corpus.recordings:
        sys.exit(f"There is no WAV or FLAC file under {args.folder}.")

    transformers.logging.set_verbosity_error()
    try:
        scorer = Scorer(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use the model {args.model}: {error}")

    def skip(path: Path, reason: object) -> None:
        tqdm.write(f"Skipped {path.relative_to(args.folder)}: {reason}", file=sys.stderr)

    scores = rank(corpus, scorer, args.chunk_size, args.max_seconds, skip)
    if not scores:
        sys.exit(f"No recording under {args.folder} could be used.")
    sys.stdout.reconfigure(errors="backslashreplace")  # for what its encoding lacks
    print("rank\tnorm\tloss\tfile\ttranscript")
    for place, (norm, loss, path, transcript) in enumerate(scores, 1):
        print(f"{place}\t{norm:.4g}\t{loss:.4g}\t{path.relative_to(args.folder)}\t{transcript}")
    print(f"Ranked {len(scores)} of {len(corpus.recordings)} recordings.", file=sys.stderr)


if __name__ == "__main__":
    main()
