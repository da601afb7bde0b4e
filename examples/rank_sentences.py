"""Ranks sentences by how well they answer a query, with the MiniLM sentence encoder.

    python examples/rank_sentences.py
    python examples/rank_sentences.py "your query" "a sentence" "another sentence"

Needs the `examples` extra. The first run downloads the model (90 MB).
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import strida

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "My laptop will not turn on."
SENTENCES = [
    "Knead the dough and let it rise overnight.",
    "The night train to Vienna leaves at nine.",
    "A flat battery can keep a computer from starting.",
    "Turn left on the bridge.",
    "Check that the charger is plugged in, then hold the power button.",
]


def embed(sentences: list[str]) -> NDArray[np.float32]:
    """A unit vector for each sentence. Sentences that mean much the same get vectors that lie close together."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(sentences, padding=Padding())  # to the longest: the model takes any length
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])

    model = strida.load(f"hf://{REPOSITORY}/onnx/model.onnx")
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))

    vectors = tokens.sum(axis=1, where=mask[..., None] == 1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Ranks sentences by how close they are in meaning to a query.")
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    vectors = embed([arguments.query, *arguments.sentences])
    similarities = vectors[1:] @ vectors[0]
    print(f"Closest in meaning to: {arguments.query}")
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:6.2f}  {arguments.sentences[index]}")


if __name__ == "__main__":
    main()
