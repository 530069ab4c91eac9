"""How well a preset repeats each matrix product of a real build of llama.cpp.

    python benchmarks/presets.py llamacpp-cuda --build path/to/build

For each format and size of call, it prints the largest relative error of any product under the
preset, and under f32 for scale. Each product gets the engine's own input.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from qdiff.capture import LlamaCpp
from qdiff.files.formats import FORMATS
from qdiff.making.seeded import write_seeded

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.matmuls import product_errors

SIZES = (48, 4, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset")
    parser.add_argument("--build")
    parser.add_argument("--flags", default="", help='as --flags="-t 1"')
    parser.add_argument("--formats", nargs="+", default=list(FORMATS))
    args = parser.parse_args()

    print("format", *(f"{size} tokens: preset (f32)" for size in SIZES), sep="\t")
    for name in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = write_seeded(Path(folder) / "model.gguf", "llama", name)
            with LlamaCpp(path, f"-ub {SIZES[0]} {args.flags}", build=args.build) as engine:
                run = engine.run(range(100, 100 + SIZES[0] + SIZES[1]), 2, taps=True)
            tables = [product_errors(engine.file, run, setup) for setup in (args.preset, "f32")]
            own = [key for key, tensor in engine.file.tensors.items() if tensor.format.name == name]
            worst = ([max(t.get((key, size), 0) for key in own) for t in tables] for size in SIZES)
            print(name, *(f"{preset:.1e} ({plain:.1e})" for preset, plain in worst), sep="\t")
    print(run.engine)


if __name__ == "__main__":
    main()
