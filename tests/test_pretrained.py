"""Small pretrained models give eager attention's outputs, under our name and under `patch()`."""

import math

import pytest
import torch
import transformers
import undivided
from models import assert_close_to_eager

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*undivided")]
undivided.transformers.register()
TEXTS = ["The capital of France is", "Count with me: one, two, three,"]


def load(kind, name, **options):
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"skipped without {name}: {error}")


@pytest.fixture
def agreed(kernel_calls):
    @torch.no_grad()
    def results(kind, name, run):
        """What `run(model)` gives with us, once it has been compared with eager's."""
        model = load(kind, name, dtype=torch.float32, attn_implementation="undivided")
        found, calls = run(model), kernel_calls.total()
        model.set_attn_implementation("sdpa")
        with undivided.patch():
            patched = run(model)
        assert 0 < calls < kernel_calls.total()
        model.set_attn_implementation("eager")
        assert_close_to_eager([found, patched], [run(model)] * 2)
        return found

    return results


def test_a_decoder(agreed):
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"output_logits": True, "return_dict_in_generate": True}
    tokenizer = load("AutoTokenizer", name, padding_side="left")
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)

    def run(model):
        return torch.stack(model.generate(**inputs, max_new_tokens=6, do_sample=False, **options).logits, 1)

    texts = tokenizer.batch_decode(agreed("AutoModelForCausalLM", name, run).argmax(-1))
    assert "Paris" in texts[0] and "four" in texts[1]


def test_an_encoder(agreed):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = load("AutoTokenizer", name)([*TEXTS, "Paris is in France"], return_tensors="pt", padding=True)
    first = agreed("AutoModel", name, lambda model: model(**inputs).last_hidden_state)[:, 0]
    assert first[0] @ first[2] > first[0] @ first[1]


def test_a_speech_model(agreed):
    name, time = "openai/whisper-tiny", torch.arange(32000) / 16000
    chirp = (2 * math.pi * 300 * time * (1 + time)).sin().numpy()
    inputs = load("AutoFeatureExtractor", name)(chirp, sampling_rate=16000, return_tensors="pt")
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363, 440]])
    agreed("AutoModelForSpeechSeq2Seq", name, lambda model: model(**inputs).logits)


def test_a_vision_model(agreed):
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), 224, mode="bicubic")
    agreed("AutoModel", "facebook/dinov2-small", lambda model: model(image).last_hidden_state)
