import numpy as np
import pytest

import rtobs
from rtobs.base.errors import InputError
from rtobs.networks.importing import load_network
from rtobs.targets.hil import run_hil
from support.networks import forward

onnx = pytest.importorskip("onnx")
RNG = np.random.default_rng(0)
SHAPES = {
    "w1": (4, 2),
    "b1": (4,),
    "w2": (3, 4),
    "b2": (3,),
    "s": (3, 2),
    "k1": (2, 4),
    "k2": (4, 3),
    "mean": (2,),
}
ARRAYS = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
ARRAYS |= {
    "low": np.float32(-1),
    "high": np.float32(1),
    "six": np.float32(6),
    "flat": np.array([-1, 2]),
    "huge": np.float32(1e7),
    "-huge": np.float32(-1e7),
    "zero": np.array(0),
    "first": np.array([0]),
    "rest": np.array([-1]),
    "row": np.array([1, -1]),
    "var": np.full(4, 2, "f4"),
}
FIRST, LAST = ("Gemm", "x w1 b1", "a", {"transB": 1}), ("Gemm", "h w2 b2", "y", {"transB": 1})
GRAPHS = {
    "PyTorch": [FIRST, ("Tanh", "a", "h"), LAST],
    "Keras": [
        ("MatMul", "x k1", "m"),
        ("Add", "m b1", "a"),
        ("LeakyRelu", "a", "h", {"alpha": 0.3}),
        ("MatMul", "h k2", "n"),
        ("Add", "b2 n", "o"),
        ("Identity", "o", "y"),
    ],
    "residual": [
        FIRST,
        ("Clip", "a low high", "h"),
        ("Gemm", "h w2 b2", "o", {"transB": 1, "alpha": 0.5, "beta": 2.0}),
        ("Transpose", "s", "t"),
        ("MatMul", "x t", "d"),
        ("Sub", "d o", "y"),
    ],
    "normalised, with a last activation": [
        ("Reshape", "x flat", "r"),
        ("Sub", "r mean", "c"),
        ("Div", "c six", "n"),
        ("Gemm", "n k1", "g"),
        ("BatchNormalization", "g b1 b1 b1 var", "a"),
        ("Relu", "a", "h"),
        ("Gemm", "h w2 b2", "o", {"transB": 1}),
        ("Sigmoid", "o", "p"),
        ("Mul", "six p", "y"),
    ],
    "x.view(x.size(0), -1)": [
        ("Shape", "x", "sides"),
        ("Gather", "sides zero", "n"),
        ("Unsqueeze", "n first", "batch"),
        ("Concat", "batch rest", "shape", {"axis": 0}),
        ("Reshape", "x shape", "v"),
        ("Flatten", "v", "f"),
        ("Gemm", "f k1", "y"),
    ],
}
CLIPS = ["low six", "high six", "low", " high", "low huge", "-huge huge", "-huge high", "-huge", ""]
GRAPHS |= {f"clip {ends}": [FIRST, ("Clip", f"a {ends}".strip(), "h"), LAST] for ends in CLIPS}


def save(path, nodes, arrays=ARRAYS, inputs=2, **options):
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(op, a.split(" "), [b], **dict(*keys)) for op, a, b, *keys in nodes],
        "network",
        [
            helper.make_tensor_value_info(
                "x", onnx.TensorProto.FLOAT, ["batch", *np.ravel(inputs).tolist()]
            )
        ],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in arrays.items()],
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
        path,
        **options,
    )
    return path


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_gives_what_onnx_runtime_does(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    sides = (2, 1) if "view" in name else (2,)
    path = save(tmp_path / "n.onnx", GRAPHS[name], inputs=sides)
    x = RNG.normal(0, 3, (50, *sides)).astype("f4")
    (expected,) = runtime.InferenceSession(path).run(None, {"x": x})
    assert forward(load_network(path), x.reshape(50, 2)) == pytest.approx(expected, abs=2e-5)


def test_weights_in_a_file_beside_the_graph_are_read(tmp_path):
    options = {"save_as_external_data": True, "location": "n.onnx.data", "size_threshold": 0}
    path = save(tmp_path / "n.onnx", GRAPHS["PyTorch"], **options)
    assert np.array_equal(load_network(path).matrices[0][:, :2], ARRAYS["w1"])
    (tmp_path / "n.onnx.data").unlink()
    with pytest.raises(InputError, match="not a whole ONNX model"):
        load_network(path)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ([("Elu", "a", "e"), ("Softmax", "e", "h")], "unsupported operator Elu, Softmax"),
        ([("Clip", "a six low", "h")], "operator Clip"),
        ([("Sigmoid", "a", "g"), ("Mul", "g a", "h")], "SiLU"),
        ([("Reshape", "a row", "h")], "operator Reshape"),
        ([("Reshape", "a rest", "h")], "operator Reshape"),
        ([("Flatten", "a", "h", {"axis": 0})], "operator Flatten"),
        ([("Flatten", "a", "h", {"axis": 2})], "operator Flatten"),
        ([("Gather", "a first", "h")], "operator Gather"),
        ([("Shape", "a", "n"), ("Cast", "n", "h", {"to": 1})], "operator Cast"),
        ([("Mul", "a a", "h")], "operator Mul"),
        ([("Div", "six a", "h")], "operator Div"),
        ([("Tanh", "a", "t"), ("Add", "t a", "u"), ("Tanh", "u", "h")], "operator Tanh"),
        ([("Tanh", "a", "t"), ("Relu", "a", "u"), ("Add", "t u", "h")], "operator Relu"),
        ([("Reshape", "a flat", "h")], "operator Reshape"),
        ([("Cast", "a", "h", {"to": 6})], "operator Cast"),
    ],
)
def test_what_is_unsupported_is_named(middle, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_network(save(tmp_path / "n.onnx", [FIRST, *middle, LAST]))


@pytest.mark.parametrize("order", ["w1 b1 w2 b2", "w1 w2 b1 b2"])
def test_arrays_give_the_same_network_as_the_graph(order, tmp_path):
    np.savez(
        tmp_path / "n.npz", **{name: ARRAYS[name] for name in order.split()}, activation="tanh"
    )
    graph = load_network(save(tmp_path / "n.onnx", GRAPHS["PyTorch"]))
    assert load_network(tmp_path / "n.npz").model_dump() == graph.model_dump()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": ARRAYS["w1"], "b": ARRAYS["w2"]}, "names no activation"),
        ({"a": ARRAYS["k1"], "b": ARRAYS["k2"], "activation": "relu"}, "transpose"),
        ({"a": np.full((1, 1), np.nan)}, "finite"),
        ({"a": np.array([[{}]])}, "plain arrays"),
        ({"a": ARRAYS["w1"], "b": ARRAYS["w2"], "activation": "gelu"}, "unknown activation"),
        ({}, "0 weight matrices"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "n.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_network(tmp_path / "n.npz")


@pytest.mark.parametrize("name", ["n.onnx", "n.npz", "n.pt"])
@pytest.mark.parametrize("content", [b"", b"hello, world"])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_network(tmp_path / name)


def test_a_plain_exported_network_is_certified_and_runs_on_the_target(tmp_path):
    first, bias = np.array([[2.0], [-1.0], [0.5]], "f4"), np.array([0.1, 0.3, -0.2], "f4")
    last = (np.array([[40.0], [400.0]]) @ np.linalg.pinv(first)).astype("f4")
    arrays = {"w1": first, "b1": bias, "w2": last, "b2": -last @ np.tanh(bias)}
    save(tmp_path / "mine.onnx", GRAPHS["PyTorch"], arrays, inputs=1)
    (tmp_path / "cart.toml").write_text(
        'dt = 0.002\nestimator = { network = "mine.onnx" }\n'
        '[states]\np = { rate = "v", initial_std = 0.02 }\n'
        'v = { rate = "0", noise_std = 0.2, initial_std = 0.2 }\n'
        '[sensors]\ny = { measures = "p", noise_std = 0.002 }\n'
    )
    rtobs.design(rtobs.Model.load(tmp_path / "cart.toml")).save(tmp_path / "design.json")
    (tmp_path / "mine.onnx").unlink()
    assert run_hil(tmp_path / "design.json", tmp_path / "hil").passed
    assert "Regional: " in (tmp_path / "hil" / "report.html").read_text()
