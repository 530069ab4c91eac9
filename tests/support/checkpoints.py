"""Tiny checkpoints that transformers builds and saves, and llama.cpp's converter turns to GGUF."""

import json
import subprocess
import sys

from support import peers
from support.texts import paragraphs

VOCABULARY = 400
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def build(model_type, **settings):
    """A float32 model in which every parameter matters. transformers starts some at 0 or 1."""
    torch, transformers = peers.package("torch"), peers.package("transformers")
    settings = {key: value for key, value in (SIZES | settings).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=1.4 / parameter.shape[-1] ** 0.5)
        else:
            parameter.data += torch.randn_like(parameter) / 4
    for name, values in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            values += torch.randn_like(values) / 8
        elif name.endswith("A_log"):  # From heads that remember all to heads that forget at once.
            values.copy_(torch.linspace(-5, 1, len(values)))
    return model.eval()


def logits(model, ids):
    torch = peers.package("torch")
    with torch.no_grad():
        return model(torch.tensor([list(map(int, ids))])).logits[0].numpy()


def add_tokenizer(folder):
    """A SentencePiece model, which the converter takes for every family."""
    with (folder / "tokenizer.model").open("wb") as file:
        peers.package("sentencepiece").SentencePieceTrainer.train(
            sentence_iterator=iter(paragraphs()[:20]),
            model_writer=file,
            vocab_size=VOCABULARY,
            model_type="bpe",
            byte_fallback=True,
            num_threads=1,
            minloglevel=2,
        )


def edit_config(folder, **changes):
    """Set keys of config.json. `...` removes one."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


# Most families' converters take only their own published tokenizers, which they know by a hash.
CONVERTER = """
import sys, convert_hf_to_gguf
from conversion.base import TextModel

prepare = TextModel.prepare_metadata
def with_any_tokenizer(self, vocab_only):
    self.set_vocab = self._set_vocab_sentencepiece
    prepare(self, vocab_only)

for folder, kind, name, *flags in map(str.splitlines, sys.argv[1:]):
    TextModel.prepare_metadata = with_any_tokenizer if "any" in flags else prepare
    flags = [flag for flag in flags if flag != "any"]
    sys.argv[1:] = [folder, "--outtype", kind, "--outfile", f"{folder}/{name}", *flags]
    convert_hf_to_gguf.main()
"""


def convert(jobs):
    """Each job is a folder, a type, the GGUF's name and flags. One process does all, as torch is
    slow to import."""
    arguments = ["\n".join(map(str, job)) for job in jobs]
    command = [sys.executable, "-B", "-c", CONVERTER, *arguments]
    done = subprocess.run(command, cwd=peers.llama_cpp_source(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
