"""Holds the tokenizers that are built from GGUF files against the originals' ids, and times the building.

It takes the files models/ggml-vocab-*.gguf of llama.cpp's source, which have texts and their ids beside them.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from strida import UnsupportedError
from strida.formats.weights import gguf
from strida.llm.text.assets import Assets

_SEPARATOR = "\n__ggml_vocab_test__\n"


def agrees(file: Path) -> bool:
    started = time.perf_counter()
    try:
        tokenizer = Assets.from_gguf(gguf.read(file).metadata).tokenizer_for("text")
    except UnsupportedError as error:
        print(f"{file.stem:28}{str(error).partition(';')[0]}")
        return True
    seconds = time.perf_counter() - started
    texts = Path(f"{file}.inp").read_bytes().decode().split(_SEPARATOR)[:-1]
    wanted = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    same = sum(
        tokenizer.encode(text, framed=False) == ids and tokenizer.decode(ids) == text
        for text, ids in zip(texts, wanted, strict=True)
    )
    print(f"{file.stem:28}{same} of {len(texts)} texts agree; built in {seconds:.2f} s")
    return same == len(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="llama.cpp's models folder")
    files = [path.with_suffix("") for path in sorted(parser.parse_args().folder.glob("ggml-vocab-*.gguf.inp"))]
    results = [agrees(file) for file in files]
    raise SystemExit(not (results and all(results)))


if __name__ == "__main__":
    main()
