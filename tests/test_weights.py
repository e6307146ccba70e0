"""Tensor types against the gguf package, and the readers against whole and damaged files."""

import json
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf.quants import dequantize, quantize
from safetensors.numpy import save

FLOAT_TYPES = ["f32", "f16", "bf16"]
WRITTEN_TYPES = ["q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_0"]
READ_ONLY_TYPES = ["q4_1", "q3_k", "iq4_nl", "iq4_xs"]


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


@pytest.fixture
def convert(build_dir, tmp_path):
    def run(direction, name, data):
        data.tofile(tmp_path / "in")
        command = [build_dir / "convert_blocks", direction, name, tmp_path / "in", tmp_path / "out"]
        subprocess.run(command, check=True, capture_output=True)
        return np.fromfile(tmp_path / "out", np.uint8 if direction == "quantize" else np.float32)

    return run


@pytest.fixture
def listing(build_dir):
    def run(*paths):
        done = subprocess.run([build_dir / "list_tensors", *paths], check=True, capture_output=True, text=True)
        lines = done.stdout.splitlines()
        assert len(lines) == len(paths)
        return lines

    return run


@pytest.fixture(scope="module")
def weights():
    """Heavy-tailed, like trained ones, and with rows of different scales."""
    random = np.random.default_rng(0)
    return (random.standard_t(6, (256, 512)) * random.uniform(0.005, 0.2, (256, 1))).astype(np.float32).ravel()


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


@pytest.mark.parametrize("name", FLOAT_TYPES + WRITTEN_TYPES + READ_ONLY_TYPES)
def test_random_blocks_dequantise_as_in_the_gguf_package(convert, name):
    blocks = np.random.default_rng(1).integers(0, 256, 4096 * gguf.GGML_QUANT_SIZES[kind(name)][1], np.uint8)
    with np.errstate(all="ignore"):
        expected = dequantize(blocks, kind(name))
    np.testing.assert_array_equal(convert("dequantize", name, blocks), expected)


def test_q8_0_has_the_reference_bytes(convert, weights):
    halves = np.concatenate([[127], np.arange(-15, 16) + 0.5, [127], np.nextafter(np.float32(0.5), 0) * np.ones(31)])
    values = np.concatenate([weights, halves, np.zeros(32)]).astype(np.float32)
    assert convert("quantize", "q8_0", values).tobytes() == quantize(values, kind("q8_0")).tobytes()


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q5_1"])
def test_the_scale_search_beats_the_reference_rounding(convert, weights, name):
    own, reference = convert("quantize", name, weights), quantize(weights, kind(name))
    assert rms(dequantize(own, kind(name)) - weights) < rms(dequantize(reference, kind(name)) - weights)


@pytest.mark.parametrize(("name", "bits"), [("q4_k", 4), ("q5_k", 5), ("q6_k", 6)])
def test_k_types_beat_plain_rounding_with_exact_scales(convert, weights, name, bits):
    if name == "q6_k":
        parts = weights.reshape(-1, 16)
        start, step = 0, np.abs(parts).max(1, keepdims=True) / 32
    else:
        parts = weights.reshape(-1, 32)
        start, step = parts.min(1, keepdims=True), np.ptp(parts, 1, keepdims=True) / (2**bits - 1)
    plain = np.round((parts - start) / step) * step + start
    assert rms(dequantize(convert("quantize", name, weights), kind(name)) - weights) < rms(plain - parts)


@pytest.mark.parametrize("name", WRITTEN_TYPES)
def test_unusual_blocks_keep_their_values(convert, name):
    ramp = np.linspace(1, 2, 256)
    blocks = [0 * ramp, 0 * ramp + 0.3, 0 * ramp - 0.3, ramp, -ramp, 1e4 * ramp, 1e-4 * ramp, np.eye(256)[77]]
    for block in [*blocks, 1e-40 * ramp]:
        restored = dequantize(convert("quantize", name, block.astype(np.float32)), kind(name))
        np.testing.assert_allclose(restored, block, rtol=0, atol=np.abs(block).max() / 15 + 1e-30)


@pytest.mark.parametrize("name", WRITTEN_TYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_stays_so(convert, weights, name, poison):
    values = weights[:256].copy()
    values[5] = poison
    with np.errstate(all="ignore"):
        assert not np.isfinite(dequantize(convert("quantize", name, values), kind(name))[5])


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, code, payload):
    return text(name) + struct.pack("<I", code) + payload


def entry(name=b"a", shape=(8, 2), code=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, code, offset)


def gguf_bytes(keys=(), entries=None, version=3, counts=None, alignment=32):
    """The data is 128 bytes of 1."""
    entries = [entry()] if entries is None else entries
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    header += b"".join([*keys, *entries])
    return header + bytes(-len(header) % alignment) + b"\1" * 128


def safetensors_bytes(**changes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2, 8], "data_offsets": [0, 64]} | changes}).encode()
    return text(header) + b"\1" * 64


def u32(value):
    return struct.pack("<I", value)


WHOLE_GGUF = gguf_bytes(
    [
        key(b"name", 8, text(b"tiny")),
        key(b"tokens", 9, struct.pack("<IQ", 8, 2) + text(b"x") + text(b"yz")),
        key(b"nested", 9, struct.pack("<IQIQH", 9, 1, 2, 1, 7)),
        key(b"general.alignment", 4, u32(64)),
    ],
    [entry(), entry(b"b", (32,), 1, 64)],
    version=2,
    alignment=64,
)
WHOLE_SAFETENSORS = save({"a": np.ones((2, 8), np.float32), "b": np.ones(3, np.float16)}, {"format": "pt"})


def write_checkpoints(root, form, contents):
    paths = []
    for index, content in enumerate(contents):
        folder = root / str(index)
        folder.mkdir()
        (folder / f"model.{form}").write_bytes(content)
        paths.append(folder / "model.gguf" if form == "gguf" else folder)
    return paths


@pytest.mark.parametrize(
    ("form", "whole", "expected"),
    [
        ("gguf", WHOLE_GGUF, 'ok "a":f32:2:8:64 "b":f16:1:32:64'),
        ("safetensors", WHOLE_SAFETENSORS, f'ok "a":f32:2:8:{16 * (0x3F + 0x80)} "b":f16:1:3:{3 * 0x3C}'),
    ],
    ids=["gguf", "safetensors"],
)
def test_a_file_cut_at_any_byte_is_refused(listing, tmp_path, form, whole, expected):
    *cut, complete = listing(*write_checkpoints(tmp_path, form, [whole[:size] for size in range(len(whole) + 1)]))
    assert complete == expected
    assert all(line.startswith("error") for line in cut)
    assert all("truncated" in line for line in cut[4:])


@pytest.mark.parametrize(("form", "whole"), [("gguf", WHOLE_GGUF), ("safetensors", WHOLE_SAFETENSORS)], ids=["g", "s"])
def test_any_damaged_byte_gives_one_line(listing, tmp_path, form, whole):
    damaged = [whole[:at] + bytes([byte]) + whole[at + 1 :] for at in range(len(whole)) for byte in (0, 10, 0xFF)]
    lines = listing(*write_checkpoints(tmp_path, form, damaged))
    assert {line.split()[0] for line in lines} == {"ok", "error"}


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
BAD_GGUF = {
    "not a GGUF file": b"<html></html>",
    "git-LFS pointer": LFS_POINTER,
    "version 1 is not supported": gguf_bytes(version=1),
    "big-endian": gguf_bytes(version=3 << 24),
    "keys; the most is": gguf_bytes(counts=(1, 2**63)),
    "tensors; the most is": gguf_bytes(counts=(2**63, 0)),
    "key number 1 is empty": gguf_bytes([key(b"", 4, u32(1))]),
    'key "k" appears twice': gguf_bytes([key(b"k", 4, u32(1))] * 2),
    "unknown value type 13": gguf_bytes([key(b"k", 13, u32(1))]),
    "unknown value type 99": gguf_bytes([key(b"k", 9, struct.pack("<IQ", 99, 1))]),
    'key "k": the header runs past': gguf_bytes([key(b"k", 9, struct.pack("<IQ", 10, 2**61))]),
    "nested more than": gguf_bytes([key(b"k", 9, struct.pack("<IQ", 9, 1) * 1000)]),
    "power of two, not 0": gguf_bytes([key(b"general.alignment", 4, u32(0))]),
    "general.alignment must be an integer, not string": gguf_bytes([key(b"general.alignment", 8, text(b"32"))]),
    "empty name": gguf_bytes(entries=[entry(b"")]),
    'tensor "a" appears twice': gguf_bytes(entries=[entry(), entry(offset=64)]),
    "has 5 dimensions": gguf_bytes(entries=[entry(shape=(1,) * 5)]),
    "impossible dimension 0": gguf_bytes(entries=[entry(shape=(0, 2))]),
    "impossible dimension 4294967296": gguf_bytes(entries=[entry(shape=(2**32, 2**32))]),
    "rows of 8 weights, but a q8_0 block holds 32": gguf_bytes(entries=[entry(code=8)]),
    "unsupported type iq2_xxs; supported: f32, f16": gguf_bytes(entries=[entry(code=16)]),
    "unsupported type number 1000": gguf_bytes(entries=[entry(code=1000)]),
    "not a multiple of the alignment": gguf_bytes(entries=[entry(offset=4)]),
    f"from offset {2**64 - 32}": gguf_bytes(entries=[entry(offset=2**64 - 32)]),
    '"a" and "b" overlap': gguf_bytes(entries=[entry(), entry(b"b", offset=32)]),
}
BAD_SAFETENSORS = {
    "git-LFS pointer": LFS_POINTER,
    "not a safetensors file": b"<html></html>",
    "not a JSON object": text(b"[]"),
    'unsupported type "F8_E4M3"; supported: F32, F16, BF16': safetensors_bytes(dtype="F8_E4M3"),
    "whole numbers as shape": safetensors_bytes(shape=[-2, 8]),
    "impossible dimension": safetensors_bytes(shape=[2**40, 2**40]),
    "has 1 data_offsets": safetensors_bytes(data_offsets=[0]),
    "takes 32 bytes by its shape": safetensors_bytes(shape=[8]),
    "truncated or corrupt": safetensors_bytes(data_offsets=[2**64 - 1, 63]),
}


@pytest.mark.parametrize(("form", "cases"), [("gguf", BAD_GGUF), ("safetensors", BAD_SAFETENSORS)], ids=["g", "s"])
def test_a_malformed_file_is_refused_with_its_cause(listing, tmp_path, form, cases):
    paths = write_checkpoints(tmp_path, form, cases.values())
    for cause, path, line in zip(cases, paths, listing(*paths), strict=True):
        assert cause in line
        assert line.startswith(f"error {path}")


def test_a_split_gguf_file_needs_all_its_parts_in_order(listing, tmp_path):
    paths = [tmp_path / f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
    for index, path in enumerate(paths):
        keys = [key(b"split.no", 4, u32(index)), key(b"split.count", 4, u32(2))]
        path.write_bytes(gguf_bytes(keys, [entry(b"t%d" % index)]))
    whole, later = listing(*paths)
    assert whole == 'ok "t0":f32:2:8:64 "t1":f32:2:8:64'
    assert "name the first, whose name must end in -00001-of-00002.gguf" in later
    paths[1].write_bytes(paths[0].read_bytes())
    assert "is not part 2" in listing(paths[0])[0]
    paths[1].unlink()
    assert f"cannot read {paths[1]}" in listing(paths[0])[0]


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"a": "absent.safetensors"}, "absent.safetensors: No such file"),
        ({"z": "one.safetensors"}, 'tensor "z" is not in its shard'),
        ({"a": "../one.safetensors"}, "a file beside the index"),
        (None, "has no weight_map"),
    ],
)
def test_an_index_that_disagrees_with_its_shards_is_refused(listing, tmp_path, weight_map, cause):
    (tmp_path / "one.safetensors").write_bytes(WHOLE_SAFETENSORS)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert cause in listing(tmp_path)[0]


@pytest.mark.parametrize(
    ("name", "advice"), [("pytorch_model.bin", "save the model as safetensors"), ("m.gguf", "name the file itself")]
)
def test_a_folder_without_safetensors_says_what_to_do(listing, tmp_path, name, advice):
    (tmp_path / name).touch()
    assert advice in listing(tmp_path)[0]
