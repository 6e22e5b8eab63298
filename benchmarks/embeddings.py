"""Compare omlx's embeddings and relevance scores with those of sentence-transformers and transformers.

    python -m venv /tmp/reference && /tmp/reference/bin/pip install sentence-transformers
    python benchmarks/embeddings.py /tmp/reference/bin/python [MODEL ...] [--save tests/core/embeddings/reference.json]

Without MODEL it takes two MiniLM models and a tiny random model of each supported kind. Exits 1 on a mismatch.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

REAL = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
MIN_COSINE, MAX_ERROR = 0.9999, 1e-3
SAVED_DIMENSIONS = 8


def reference(job):
    """Return the reference's results. This runs in the other environment, which has PyTorch and no omlx."""
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if job["kind"] == "embedding":
        return SentenceTransformer(job["path"], device="cpu").encode(job["texts"]).tolist()
    if job["architecture"] == "qwen3":
        return [qwen3_reference(job, text) for text in job["texts"]]
    pairs = [(job["query"], text) for text in job["texts"]]
    logits = torch.tensor(CrossEncoder(job["path"], device="cpu").predict(pairs, activation_fn=torch.nn.Identity()))
    return (logits.sigmoid() if logits.ndim == 1 else logits.softmax(1)[:, 1]).tolist()


def qwen3_reference(job, document):
    """Score a document as the model card describes, using the whole language-model head."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["path"])
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {job['query']}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    [architecture] = transformers.AutoConfig.from_pretrained(job["path"]).architectures
    model = getattr(transformers, architecture).from_pretrained(job["path"])
    logits = model(**tokenizer(prompt, return_tensors="pt", add_special_tokens=False)).logits[0]
    if logits.ndim == 1:
        return logits[0].sigmoid().item()
    return logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()


def ours(info, query, texts):
    from omlx.core.embeddings.encoder import load_encoder
    from omlx.core.embeddings.tokenizer import batches, load_encoder_tokenizer

    text, encoder = load_encoder_tokenizer(info), load_encoder(info)
    inputs = text.inputs(texts, truncate=True) if info.kind == "embedding" else text.pairs(query, texts, truncate=True)
    inputs = list(inputs)
    rows = {}
    for group in batches(inputs, 2048):
        rows.update(zip(group, encoder.run([inputs[index] for index in group]), strict=True))
    return np.array([rows[index] for index in range(len(texts))])


def compare(name, got, expected):
    error = np.abs(got - expected).max()
    if got.ndim == 1:
        agrees = (got.argsort() == expected.argsort()).all()
        detail = "same order" if agrees else "ANOTHER ORDER"
    else:
        cosine = ((got * expected).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)).min()
        agrees, detail = cosine >= MIN_COSINE, f"lowest cosine {cosine:.7f}"
    passed = agrees and error <= MAX_ERROR
    print(f"{'ok  ' if passed else 'FAIL'} {name:60} {detail:24} largest error {error:.1e}")
    return passed


def main(scratch):
    from omlx.cli.resolve import ensure_model
    from omlx.core.config.settings import Settings
    from omlx.core.devices import host
    from omlx.core.devices.cpu import blas

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="a Python that has sentence-transformers")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--save", type=Path, help="write the reference's numbers here, for the tests")
    options = parser.parse_args()
    if host.device_kind() == "cpu":
        blas.load()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.encoders import QUERY, TEXTS, VARIANTS

    tiny = [] if options.models else [str(build(scratch / name)) for name, build in VARIANTS.items()]
    infos = [ensure_model(name, Settings()) for name in (options.models or REAL) + tiny]
    # The real models also get texts that are too long, are empty, or contain special tokens.
    edge_cases = ["The sky at noon, and at dusk. " * 200, "", "  padded\n", "title [SEP] abstract </s> <pad> end"]
    texts = [TEXTS if str(info.path) in tiny else TEXTS + edge_cases for info in infos]
    jobs = [
        {"path": str(info.path), "kind": info.kind, "architecture": info.architecture, "query": QUERY, "texts": own}
        for info, own in zip(infos, texts, strict=True)
    ]
    exchange = scratch / "exchange.json"
    exchange.write_text(json.dumps(jobs))
    subprocess.run([options.python, __file__, "--reference", exchange], check=True)
    source, *results = json.loads(exchange.read_text())
    expected = [np.array(result) for result in results]
    print(source)
    passed = [compare(i.name, ours(i, QUERY, t), e) for i, t, e in zip(infos, texts, expected, strict=True)]
    if options.save:
        save(options.save, source, {i.name: e[: len(TEXTS)] for i, e in zip(infos, expected, strict=True)})
    return 0 if all(passed) else 1


def save(file, source, results):
    """Write the reference's results for the tests, keeping a few evenly spaced components of each vector."""
    table = {"source": f"{source}, by benchmarks/embeddings.py"}
    for name, result in results.items():
        kept = result if result.ndim == 1 else result[:, :: result.shape[1] // SAVED_DIMENSIONS]
        table[name] = np.vectorize(lambda value: float(f"{value:.5g}"))(kept).tolist()
    file.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in table.items()) + "\n}\n")


def run_reference(exchange):
    from importlib.metadata import version

    source = ", ".join(f"{name} {version(name)}" for name in ("sentence-transformers", "transformers", "torch"))
    exchange.write_text(json.dumps([source, *map(reference, json.loads(exchange.read_text()))]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--reference"]:
        run_reference(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(main(Path(folder)))
