"""Sorts a command line of llama.cpp, as pasted from a report, by what it does to the logits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qdiff.errors import QdiffError

# Each pair has the flags that take a value, and those that take none. `serve` shares these three.
SLOTS = (
    "--keep -dt --defrag-thold -cram --cache-ram --cache-reuse -ctxcp --ctx-checkpoints "
    "--swa-checkpoints -cpent --checkpoint-every-n-tokens -sps --slot-prompt-similarity "
    "-cms --checkpoint-min-step",
    "--cache-idle-slots --no-cache-idle-slots",
)
SPECULATION = (
    "--spec-type --spec-draft-n-max --draft --draft-n --draft-max --spec-draft-n-min --draft-min "
    "--draft-n-min --spec-draft-p-min --draft-p-min --spec-draft-p-split --draft-p-split "
    "--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-device -devd "
    "--device-draft --spec-draft-threads -td --threads-draft --spec-draft-type-k -ctkd "
    "--cache-type-k-draft --spec-draft-type-v -ctvd --cache-type-v-draft -cd --ctx-size-draft "
    "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits --spec-ngram-mod-n-min "
    "--spec-ngram-mod-n-max --spec-ngram-mod-n-match -lcs --lookup-cache-static -lcd "
    "--lookup-cache-dynamic",
    "--spec-default --spec-draft-backend-sampling --no-spec-draft-backend-sampling",
)
UPKEEP = (
    "-to --timeout --threads-http --log-file --log-colors -lv --verbosity --log-verbosity --numa "
    "--prio --prio-batch --poll --poll-batch -C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch "
    "-Crb --cpu-range-batch --cpu-strict --cpu-strict-batch -fit --fit -fitt --fit-target -fitc "
    "--fit-ctx -lm --load-mode -lzm --lazy-mode --sse-ping-interval --log-prompts-dir",
    "--no-mmap --mlock -dio --direct-io -ndio --no-direct-io --no-warmup --perf --no-perf -v "
    "--verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps "
    "--no-log-timestamps --slots --no-webui --no-ui --log-jsonl --no-log-jsonl",
)
# Why a capture passes over some flags, and the flags.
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
        f"{SLOTS[0]} -np --parallel --slot-save-path --prompt-cache",
        f"{SLOTS[1]} -cb --cont-batching -nocb --no-cont-batching --context-shift "
        "--no-context-shift --cache-prompt --no-cache-prompt --prompt-cache-all --prompt-cache-ro",
    ),
    "the capture decodes one token at a time, with no draft": (
        f"{SPECULATION[0]} -md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft "
        "--spec-draft-hf",
        SPECULATION[1],
    ),
    "no logit depends on serving, logging or loading": (
        f"{UPKEEP[0]} --host --port --path --api-prefix --api-key --api-key-file --ssl-key-file "
        "--ssl-cert-file -a --alias --tags --sleep-idle-seconds --reasoning-format -hft --hf-token "
        "-co --color -ptc --print-token-count -mm --mmproj -mmu --mmproj-url --image-min-tokens "
        "--image-max-tokens --media-path -mmdev --mmproj-device --cors-origins --cors-methods "
        "--cors-headers --models-dir --models-max --ui-config --webui-config --ui-config-file "
        "--webui-config-file",
        f"{UPKEEP[1]} --mmap --check-tensors --offline --warmup --verbose-prompt --display-prompt "
        "--no-display-prompt --show-timings --no-show-timings --simple-io -sp --special -i "
        "--interactive -if --interactive-first -cnv --conversation -no-cnv --no-conversation -st "
        "--single-turn -mli --multiline-input --metrics --props --no-slots --webui --ui "
        "--reuse-port --no-mmproj --mmproj-auto --no-mmproj-auto --mmproj-offload "
        "--no-mmproj-offload --cors-credentials --no-cors-credentials --models-autoload "
        "--no-models-autoload --ui-mcp-proxy --webui-mcp-proxy --skip-chat-parsing",
    ),
}
# Each of these took no value until 2025.
BARE = {"-fa": "on", "--flash-attn": "on", "-co": "on", "--color": "on", "--log-colors": "on"}
# These are harmless at this value.
DEFAULTS = {"-mg": "0", "--main-gpu": "0", "--reasoning-budget": "-1"}
DEFAULTS |= {"-rea": "auto", "--reasoning": "auto", "--reasoning-effort": "default"}
# These shape the prompt. Each has an option of qdiff's that does so too.
FOR_QDIFF = {
    **dict.fromkeys(("--chat-template-file", "--chat-template-kwargs"), "it"),
    **dict.fromkeys(("-rea", "--reasoning"), "`enable_thinking` in --chat-template-kwargs"),
    "--reasoning-effort": "`reasoning_effort` in --chat-template-kwargs",
    "--chat-template": "--chat-template-file",
}
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")
_PROGRAM = re.compile(r"(.*[/\\])?(llama[-_][\w-]+|main|server)(\.exe)?")
_LINE_BREAKS = ("", "\\", "^", "`", "$")  # Of sh, cmd and PowerShell, and a shell's own prompt.


@dataclass(frozen=True)
class Pasted:
    kept: tuple[str, ...]  # The flags that may change a logit, with their values.
    notes: tuple[str, ...]  # On the rest. They quote no value, since one may be a key.


def is_bare(flag: str, after: str) -> bool:
    """Whether it is in its old form, with no value."""
    return flag in BARE and not re.fullmatch(
        r"on|off|auto|enabled|disabled|true|false|-?1|0", after
    )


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
        if is_bare(word, words[-1] if words else ""):
            words.append(BARE[word])
        if word in DEFAULTS and words[-1:] == [DEFAULTS[word]]:
            words.pop()
            continue
        if own := FOR_QDIFF.get(word):
            raise QdiffError(
                f"{word} shapes the prompt, which qdiff makes. Give {own} before `--`."
            )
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
