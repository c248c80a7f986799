"""Against onnxruntime's own headers and C++ library, in the prefix that ONNXRUNTIME_CPP names."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

ROOT, PREFIX = Path(__file__).parents[2], os.environ.get("ONNXRUNTIME_CPP")
pytestmark = [
    pytest.mark.skipif(not PREFIX, reason="needs onnxruntime-cpp: make test-onnxruntime"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def compile_cpp(source, *flags):
    (header,) = Path(PREFIX, "include").rglob("onnxruntime_c_api.h")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*command, "-isystem", header.parent, ROOT / source, *flags], check=True)


def test_our_declarations_match_the_header():
    compile_cpp("tests/native/check_onnxruntime_api.cpp", "-fsyntax-only")


def test_the_example_serves_a_model(tmp_path):
    from support.tiny_transformers import build

    program, path, libraries = tmp_path / "serve", tmp_path / "model.onnx", f"{PREFIX}/lib"
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"
    compile_cpp("examples/onnx_serve.cpp", *linking, "-o", program)
    model, _ = build("bert", P.full(), "AutoModelForSequenceClassification", num_hidden_layers=1)
    ps.sparsify(model, (16, 4), 0.5)
    ps.quantize(model, include="*.output.dense")
    queries = [torch.randint(1, 50, (1, length)) for length in (7, 1, 40)]
    ps.onnx.export(model, (queries[0], torch.ones_like(queries[0])), path)

    def serve(text):
        command = [program, ps.onnx.library_path(), path]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)

    result = serve("".join(" ".join(map(str, ids[0].tolist())) + "\n" for ids in queries))
    assert result.returncode == 0, result.stderr
    found = torch.tensor([list(map(float, line.split())) for line in result.stdout.splitlines()])
    expected = torch.cat([model(ids).logits for ids in queries])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    refusal = serve("1 two 3\n")
    assert refusal.returncode == 1 and "expected token ids" in refusal.stderr
