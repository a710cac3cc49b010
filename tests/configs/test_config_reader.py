"""read_config() gives the same config for every form of a file, and a clear error for a broken one."""

import base64
import io
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ds_gradfix import GradfixError
from ds_gradfix.cli.check import render
from ds_gradfix.compat.config_keys import known_keys
from ds_gradfix.configs import ConfigError, read_config
from ds_gradfix.configs.errors import MAX_BYTES, MAX_DEPTH
from ds_gradfix.configs.report import check_config
from ds_gradfix.settings import Settings

CONFIG = {
    "train_batch_size": "auto",
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "tensorboard": {"job_name": "2024"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 500000000},
}
CLEAN = json.dumps(CONFIG, indent=2)
LAUNCH = """compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  gradient_clipping: 1e-1
  offload_optimizer_device: cpu
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")

    def read(content, name="config.json"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(str(folder / name))

    return read


FORMS = {
    "clean": (CLEAN, None),
    "crlf": (CLEAN.replace("\n", "\r\n"), None),
    "exponent": (CLEAN.replace("500000000", "5e8"), None),
    "line comment": (CLEAN.replace("0.5,", "0.5, // why"), "line 3.*Hugging Face would refuse"),
    "leading comments": (f"# one\n\n/* two */\n{CLEAN}", "Hugging Face would refuse"),
    "trailing comma": (CLEAN.replace("true", "true,"), "Hugging Face would refuse"),
    "single quotes": (CLEAN.replace('"', "'"), "Hugging Face would refuse"),
    "no quotes or commas": (CLEAN.replace('"auto"', "auto").replace(",", ""), "Hugging Face would refuse"),
    "typing error in a comment": (CLEAN.replace("0.5,", '0.5, /* "a": True, */'), "Hugging Face would refuse"),
    "number as string": (CLEAN.replace("500000000", '"5e8"'), "strings: zero_optimization.reduce_bucket_size"),
    "switch as string": (CLEAN.replace("true", '"True"'), "string: bf16.enabled"),
    "repeated key": (CLEAN.replace("{", '{"gradient_clipping": 9,', 1), "twice: gradient_clipping"),
    "byte-order mark": (CLEAN.encode("utf-8-sig"), "byte-order mark"),
    "utf-16": (CLEAN.encode("utf-16"), "other encodings"),
    "utf-16 without a mark": (CLEAN.encode("utf-16-be"), "other encodings"),
    "utf-32": (CLEAN.encode("utf-32"), "other encodings"),
    "code page": (f"{CLEAN} // caf\xe9".encode("cp1252"), "not plain UTF-8"),
    "base64 in a file": (base64.encodebytes(CLEAN.encode()), "not from a file"),
    "code fence": (f"```json\n{CLEAN}\n```\n", "code fence"),
}


@pytest.mark.parametrize("name", ["config.json", "no_suffix"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_config(read, form, name):
    content, note = FORMS[form]
    loaded = read(content, name)
    assert loaded.config == CONFIG
    assert re.search(note, loaded.notes[0]) if note else not loaded.notes


def test_the_argument_itself_and_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    for source, notes in [("-", 0), (base64.urlsafe_b64encode(CLEAN.encode()).decode(), 0), (CLEAN, 1)]:
        loaded = read_config(source)
        assert (loaded.config, len(loaded.notes)) == (CONFIG, notes)


def test_accelerate_yaml_becomes_what_accelerate_builds(read):
    from_yaml = read(LAUNCH, "launch.yaml")
    assert from_yaml.notes == ()
    assert from_yaml.config == {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "fp16": {"enabled": False},
        "bf16": {"enabled": True},
        "gradient_clipping": 0.1,
        **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    }
    assert read(json.dumps(yaml.safe_load(LAUNCH))).config == from_yaml.config


@pytest.mark.parametrize(
    ("line", "bf16"), [("", "auto"), ("mixed_precision: no", False), ("mixed_precision: fp8", True)]
)
def test_precision_of_an_accelerate_config(read, line, bf16):
    assert read(LAUNCH.replace("mixed_precision: bf16", line), "a.yml").config["bf16"]["enabled"] == bf16


def test_yaml_that_points_to_json(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/ds.json").write_text(CLEAN)
    launch = tmp_path / "configs/launch.yaml"
    launch.write_text("deepspeed_config:\n  deepspeed_config_file: configs/ds.json\n")
    from_elsewhere = read_config(str(launch))
    assert from_elsewhere.config == CONFIG
    assert "working directory" in from_elsewhere.notes[0]
    monkeypatch.chdir(tmp_path)
    assert read_config(str(launch)).notes == ()

    launch.write_text(launch.read_text() + "  zero_stage: 1\n")
    clash = read_config(str(launch))
    assert clash.config == CONFIG
    assert "accelerate refuses zero_stage" in clash.notes[0]

    (tmp_path / "configs/ds.json").write_text(CLEAN[:-1])
    with pytest.raises(ConfigError, match=r"launch\.yaml: configs/ds\.json: line 13"):
        read_config(str(launch))
    launch.write_text("deepspeed_config:\n  deepspeed_config_file: configs/launch.yaml\n")
    with pytest.raises(ConfigError, match="must name DeepSpeed's JSON"):
        read_config(str(launch))


ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
BROKEN = {
    "python literal": ("a.json", CLEAN.replace('"auto"', "True"), "line 2: `True,`"),
    "python number": ("a.json", CLEAN.replace("0.5", "1."), r"line 3: `1\.,`"),
    "python literals in a list": ("a.json", '{\n"a": [True, False]\n}', "line 2: `True, False]`"),
    "missing comma": ("a.json", '{\n"fp16": {},\n"a": 1 "b": 2\n}', "line 3: .*missing comma"),
    "missing colon": ("a.json", CLEAN.replace('"stage":', '"stage"'), "line 11: .*':'"),
    "open string": ("a.json", CLEAN.replace('"2024"', '"2024'), "line 8: .*closing quote"),
    "cut short": ("a.json", CLEAN[:-2], "line 13: the text ends early"),
    "extra brace": ("a.json", CLEAN + "\n}", "line 15: .*closing brace"),
    "open comment": ("a.json", '{\n/* "a": 1 }', "line 2: .*never closed"),
    "curly quotes": ("a.json", CLEAN.replace('"stage"', "\u201cstage\u201d"), r"line 11: .*U\+201C"),
    "huge number": ("a.json", '{\n"a": 1e999,\n}', "line 2: .*too large"),
    "endless number": ("a.json", "{a: " + "1" * 500 + "x\n}", "line 1: .*too large"),
    "endless integer": ("a.json", '{"a": ' + "1" * 5000 + "}", "a: the number is too large"),
    "endless number before commas": ("a.json", "{a: " + "1" * 30000 + "x" + "," * 30000, "line 1: .*too large"),
    "endless yaml number": ("a.yaml", "a: " + "1:" * 2000 + "1", "(line 1|too large)"),
    "binary": ("a.json", b"PK\x03\x04\x00\x00", "not a text file"),
    "broken utf-16": ("a.json", CLEAN.encode("utf-16")[:-1], "line 14: the text ends early"),
    "empty": ("a.json", " \n", "empty"),
    "list": ("a.json", "[1]", "a list"),
    "another kind of json": ("a.json", '{"hidden_size": 8}', "not a DeepSpeed config.*hidden_size"),
    "wrong stage": ("a.json", CLEAN.replace('"stage": 2', '"stage": 4'), "stage is 4, but takes 0, 1, 2 or 3"),
    "switch for a section": ("a.json", '{"fp16": true}', "fp16 is true, but takes a section"),
    "too large": ("a.json", CLEAN + " " * MAX_BYTES, "limit of 64 KiB"),
    "too deep": ("a.json", '{"a":' * (MAX_DEPTH + 1) + "1" + "}" * (MAX_DEPTH + 1), "limit of 32 levels"),
    "far too deep": ("a.json", "[" * 50000, "limit of 32 levels"),
    "far too deep, with a comment": ("a.json", "// c\n" + "[" * 50000, "limit of 32 levels"),
    "deep yaml": ("a.yaml", "[" * 50000, "limit of 32 levels"),
    "alias bomb": ("a.yaml", ALIASES, "aliases expanded"),
    "alias loop": ("a.yaml", "a: &a [*a]", "aliases expanded"),
    "escape beyond unicode": ("a.yaml", 'a: 1\nb: "\\UFFFFFFFF"', "line 2: .*out of range"),
    "python tag": ("a.yaml", "a: 1\nb: !!python/name:len ''", "line 2: .*constructor"),
    "impossible date": ("a.yaml", "a: 1\nb: 2024-13-45", "line 2: not a valid timestamp"),
    "tab": ("a.yaml", LAUNCH.replace("  zero", "\tzero"), "line 5: .*tabs"),
    "no-break space": ("a.yaml", LAUNCH.replace("stage: ", "stage:\u00a0"), "line 5: a no-break space"),
    "no deepspeed": ("a.yaml", "distributed_type: FSDP", "does not use DeepSpeed"),
    "lost file": ("a.yaml", "deepspeed_config: {deepspeed_config_file: gone.json}", "gone.json.*no such file"),
    "recipe": ("a.yaml", "bf16: auto\ndeepspeed: zero2.json", "deepspeed names zero2.json, and there is no such file"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_unusable_input_gets_its_cause(read, fault):
    name, content, cause = BROKEN[fault]
    with pytest.raises(GradfixError, match=f"{name}: .*{cause}"):
        read(content, name)


def test_paths_that_are_not_files(tmp_path):
    for source, cause in [
        ("ds_config", "no such file"),
        ("", "no such file"),
        (str(tmp_path), "without a DeepSpeed checkpoint"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read_config(source)


def test_the_limits_themselves_are_allowed(read):
    assert read(CLEAN.ljust(MAX_BYTES)).config == CONFIG
    assert "aio" in read('{"aio":' * MAX_DEPTH + "1" + "}" * MAX_DEPTH).config
    assert "aio" in read("{gradient_clipping: 1, aio: " * MAX_DEPTH + "1" + "}" * MAX_DEPTH, "a.yaml").config


def test_yaml_aliases_within_the_limit_are_expanded(read):
    loaded = read("gradient_clipping: 1\nfp16: &off {enabled: false}\nbf16: {<<: *off}", "a.yaml")
    assert loaded.config["bf16"] == {"enabled": False}


numbers = st.integers(-(10**12), 10**12) | st.floats(-1e12, 1e12)
words = st.text(st.characters(exclude_categories=["Cs"]), max_size=8).map("w{}".format)
names = st.text("abc_", min_size=1, max_size=4)
trees = st.recursive(
    st.none() | st.booleans() | numbers | words | st.just("auto"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
spellings = st.sampled_from(
    [
        lambda config: json.dumps(config, ensure_ascii=False),
        lambda config: "// note\n" + json.dumps(config, indent="\t"),
        lambda config: json.dumps(config)[:-1] + ",}",
        lambda config: base64.b64encode(json.dumps(config).encode()).decode(),
        yaml.safe_dump,
    ]
)


@given(trees, spellings, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]), st.booleans())
def test_no_spelling_or_encoding_changes_a_config(read, tree, spell, encoding, crlf):
    config = {**CONFIG, "extra": tree}
    text = spell(config).replace("\n", "\r\n" if crlf else "\n")
    assert read(text.encode(encoding), "any").config == config


@given(numbers)
def test_a_number_in_quotes_is_that_number(read, number):
    assert read(json.dumps({"gradient_clipping": repr(number)})).config == {"gradient_clipping": number}


def assert_report_or_clear_error(read, content, name):
    try:
        lines = render(check_config(read(content, name), "0.18.9", Settings()))
    except ConfigError as error:
        lines = [str(error)]
    assert name in lines[0]
    assert all(line.isprintable() for line in lines)


scraps = st.binary(max_size=4) | st.text("{}[]:,\"'/*#\\\n\t -&!|>?%e9\x1b", max_size=6).map(str.encode)


@pytest.mark.parametrize(("text", "name"), [(CLEAN, "a.json"), (LAUNCH, "a.yaml")], ids=["json", "yaml"])
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), scraps), min_size=1, max_size=3))
def test_damage_never_crashes(read, text, name, edits):
    content = text.encode()
    for start, length, scrap in edits:
        content = content[:start] + scrap + content[start + length :]
    assert_report_or_clear_error(read, content, name)


def paths_under(section):
    for key in known_keys(section):
        path = f"{section}.{key}".lstrip(".")
        yield path
        yield from paths_under(path)


PATHS = [*paths_under(""), "max_grad_norm", "optimizer.params.freeze_step", "scheduler.params.total_num_steps"]


@pytest.mark.parametrize("value", [None, "auto", "\x1b[2J", [], {"\x1b": 1}, True, -1, float("inf"), float("nan")])
@pytest.mark.slow
def test_any_value_under_any_key_never_crashes(read, value):
    for path in PATHS:
        config = node = {"train_batch_size": 8, "optimizer": {"type": "OneBitAdam"}, "zero_optimization": {"stage": 0}}
        *sections, key = path.split(".")
        for section in sections:
            node = node.setdefault(section, {})
        node[key] = value
        assert_report_or_clear_error(read, json.dumps(config), "a.json")
