"""lm-eval's scores on `qdiff serve`, at 1 and at 16 requests at once. Needs `lm-eval[api]`.

    python benchmarks/server/harness.py MODEL [SETUP] [--questions 40] [--program lm_eval]

Two local tasks are made from Python's reference: to pick a passage's ending, and to predict it.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from servers import arguments, qdiff_server, texts

TASKS = {
    "ending": {
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "passage": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{endings[right]}}",
        "metric_list": [{"metric": "perplexity"}],
    },
}


def write_tasks(folder, count):
    words = [paragraph.split() for paragraph in texts.paragraphs()]
    with (folder / "data.jsonl").open("w") as file:
        for at in range(count):
            endings = [" ".join(other[20:24]) for other in words[at - at % 4 :][:4]]
            row = {"start": " ".join(words[at][:20]), "endings": endings, "right": at % 4}
            print(json.dumps(row), file=file)
    files = {"data_files": {"test": str(folder / "data.jsonl")}}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        whole = {"task": name, "doc_to_text": "start", **shared, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(whole))


def evaluate(args, folder, at_once):
    """The metrics, and every log-likelihood behind them."""
    output = folder / str(at_once)
    with qdiff_server(args) as server:
        model = f"base_url={server.url}/v1/completions,model=any,num_concurrent={at_once}"
        words = [args.program, "--model", "local-completions", "--model_args", model]
        words += ["--include_path", folder, "--tasks", ",".join(TASKS), "--log_samples"]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            [*words, "--output_path", output],
            env=os.environ | offline,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(next(output.rglob("results*.json")).read_text())["results"]
    scores = {
        f"{task} {name.removesuffix(',none')}": value
        for task in TASKS
        for name, value in results[task].items()
        if name.endswith(",none") and "stderr" not in name
    }
    lines = (line for p in sorted(output.rglob("samples*")) for line in p.read_text().splitlines())
    return scores, [one for line in lines for one in json.loads(line)["resps"]]


def main():
    args = arguments(__doc__, questions=40, program="lm_eval")
    with tempfile.TemporaryDirectory() as name:
        write_tasks(Path(name), args.questions)
        one, many = (evaluate(args, Path(name), at_once) for at_once in (1, 16))
    print(f" 1 at once: {one[0]}\n16 at once: {many[0]}")
    same = sum(a == b for a, b in zip(one[1], many[1], strict=True))
    print(f"{same} of {len(one[1])} log-likelihoods are the same")
    sys.exit(one != many)


if __name__ == "__main__":
    main()
