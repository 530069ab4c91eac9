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
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(std=1.4 / parameter.shape[1] ** 0.5)
        else:
            parameter.data += torch.randn_like(parameter) / 4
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


def convert(folders):
    """Write model.gguf in each folder. One process does all, as torch is slow to import."""
    program = (
        "import sys, convert_hf_to_gguf\n"
        "for folder in sys.argv[1:]:\n"
        "    sys.argv[1:] = [folder, '--outtype', 'f32', '--outfile', folder + '/model.gguf']\n"
        "    convert_hf_to_gguf.main()"
    )
    command = [sys.executable, "-B", "-c", program, *map(str, folders)]
    done = subprocess.run(command, cwd=peers.llama_cpp_source(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
