"""Sorts a command line of llama.cpp, as pasted from a report, by what it does to the logits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qdiff.errors import QdiffError

# Why a flag is passed over, and then the flags: those that take a value, and those that take none.
PASSED_OVER = {
    "qdiff's own options give the model, the prompt and the length": (
        "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo "
        "-p --prompt -f --file -sys --system-prompt -sysf --system-prompt-file "
        "-n --predict --n-predict -r --reverse-prompt",
        "-e --escape --no-escape --ignore-eos --jinja --no-jinja",
    ),
    "sampling changes no logit, and the capture is greedy": (
        "-s --seed --temp --temperature --top-k --top-p --min-p --typical --typical-p --tfs "
        "--top-nsigma --top-n-sigma --samplers --sampler-seq --sampling-seq --xtc-probability "
        "--xtc-threshold --repeat-last-n --repeat-penalty --presence-penalty --frequency-penalty "
        "--dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n "
        "--dry-sequence-breaker --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp "
        "--mirostat --mirostat-lr --mirostat-ent -l --logit-bias --grammar --grammar-file "
        "-j --json-schema -jf --json-schema-file --reasoning-budget-message",
        "-bs --backend-sampling --no-penalize-nl",
    ),
    "the capture is of one sequence, from an empty cache": (
        "-np --parallel --keep -dt --defrag-thold -cram --cache-ram --cache-reuse -ctxcp "
        "--ctx-checkpoints --swa-checkpoints -cpent --checkpoint-every-n-tokens --slot-save-path "
        "-sps --slot-prompt-similarity --prompt-cache",
        "-cb --cont-batching -nocb --no-cont-batching --context-shift --no-context-shift "
        "--cache-prompt --no-cache-prompt --cache-idle-slots --no-cache-idle-slots "
        "--prompt-cache-all --prompt-cache-ro",
    ),
    "no logit depends on serving, logging or loading": (
        "--host --port --path --api-prefix --api-key --api-key-file --ssl-key-file --ssl-cert-file "
        "-a --alias --tags -to --timeout --threads-http --sleep-idle-seconds --reasoning-format "
        "-hft --hf-token --log-file --log-colors -lv --verbosity --log-verbosity -co --color "
        "-ptc --print-token-count --numa --prio --prio-batch --poll --poll-batch -C --cpu-mask "
        "-Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict "
        "--cpu-strict-batch -fit --fit -fitt --fit-target -fitc --fit-ctx -mm --mmproj -mmu "
        "--mmproj-url --image-min-tokens --image-max-tokens --media-path",
        "--mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io --check-tensors --offline "
        "--warmup --no-warmup --perf --no-perf -v --verbose --log-verbose --log-disable "
        "--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --verbose-prompt "
        "--display-prompt --no-display-prompt --show-timings --no-show-timings --simple-io "
        "-sp --special -i --interactive -if --interactive-first -cnv --conversation -no-cnv "
        "--no-conversation -st --single-turn -mli --multiline-input --metrics --props --slots "
        "--no-slots --webui --no-webui --ui --no-ui --reuse-port --no-mmproj --mmproj-auto "
        "--no-mmproj-auto --mmproj-offload --no-mmproj-offload",
    ),
}
# Each of these took no value until 2025.
BARE = {"-fa": "on", "--flash-attn": "on", "-co": "on", "--color": "on", "--log-colors": "on"}
DEFAULTS = {"-mg": "0", "--main-gpu": "0", "--reasoning-budget": "-1"}  # Harmless at this value.
FOR_QDIFF = ("--chat-template-file", "--chat-template-kwargs")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")
_PROGRAM = re.compile(r"(.*[/\\])?(llama[-_][\w-]+|main|server)(\.exe)?")
_LINE_BREAKS = ("", "\\", "^", "`", "$")  # Of sh, cmd and PowerShell, and a shell's own prompt.


@dataclass(frozen=True)
class Pasted:
    kept: tuple[str, ...]  # The flags that may change a logit, with their values.
    notes: tuple[str, ...]  # On the rest. They quote no value, since one may be a key.


def sort_flags(pasted: Sequence[str]) -> Pasted:
    words = list(pasted)[::-1]
    kept: list[str] = []
    passed: dict[str, list[str]] = {}
    devices = re.findall(r"(?:^| )(?:-dev|--device)[ =](\S+)", " ".join(pasted))
    is_on_cpu = devices[-1:] == ["none"]
    while words:
        word = words.pop().strip()
        if word in _LINE_BREAKS or _PROGRAM.fullmatch(word):
            continue
        if _VARIABLE.match(word):
            name = word.partition("=")[0]
            raise QdiffError(f"{name} is a variable, and not a flag. Set it before `qdiff`.")
        if word.startswith("--"):
            word, equals, value = word.partition("=")
            word = word.replace("_", "-")  # As llama.cpp does.
            words += [value] if equals else []
        if word in BARE and not (words and re.fullmatch(r"\w+|-1", words[-1])):
            words.append(BARE[word])
        if word in FOR_QDIFF:
            raise QdiffError(f"{word} shapes the prompt, which qdiff makes. Give it before `--`.")
        if word in DEFAULTS and words[-1:] == [DEFAULTS[word]]:
            words.pop()
            continue
        if is_on_cpu and (count := _placing(word, words[-1:])) is not None:
            passed.setdefault("with no device, every tensor is on the CPU", []).append(word)
            del words[len(words) - count :]
            continue
        for reason, (valued, switches) in PASSED_OVER.items():
            if word in valued.split() or word in switches.split():
                passed.setdefault(reason, []).append(word)
                del words[len(words) - (word in valued.split()) :]
                break
        else:
            kept.append(word)
    notes = (f"Passed over {' '.join(flags)}: {reason}." for reason, flags in passed.items())
    return Pasted(tuple(kept), tuple(notes))


def _placing(flag: str, after: list[str]) -> int | None:
    """How many values a flag takes, if all that it does is to put tensors on the CPU."""
    if flag in ("-ot", "--override-tensor"):
        return 1 if after and all(x.endswith("=CPU") for x in after[0].split(",")) else None
    return {"-cmoe": 0, "--cpu-moe": 0, "-ncmoe": 1, "--n-cpu-moe": 1}.get(flag)
