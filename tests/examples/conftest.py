import os
import socket
import subprocess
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


@pytest.fixture
def torchrun():
    """Runs a script in two processes, and returns what they print."""

    def run(*script):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        done = subprocess.run(
            [*command, *script],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
