import sys
from pathlib import Path

import pytest

# The examples are scripts, which import each other from their own folder.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))


@pytest.fixture
def tiny_speech_model():
    """Makes a Wav2Vec2ForCTC or a HubertForCTC with random weights."""
    from transformers import AutoConfig, AutoModelForCTC

    def make(kind, **options):
        sizes = {
            "vocab_size": 32,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "conv_dim": (8, 8),
            "conv_kernel": (10, 8),
            "conv_stride": (5, 4),
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "initializer_range": 0.2,
        }
        return AutoModelForCTC.from_config(AutoConfig.for_model(kind, **sizes | options))

    return make
