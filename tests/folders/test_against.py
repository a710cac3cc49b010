"""`check EXPORT --against CHECKPOINT`, on what DeepSpeed, transformers and PEFT really write."""

import json
import shutil
import sys

import pytest
from folder_checks import check, check_in_own_process, check_text
from helpers import ROOT, on_ranks
from trainer_run import lora_model

import ds_gradfix
from ds_gradfix.audit import state_file
from ds_gradfix.audit.state import TensorFingerprint
from ds_gradfix.fingerprint.sketch import fingerprint
from ds_gradfix.runtime.status import installed_libraries
from ds_gradfix.utils.lazy import torch
from ds_gradfix.verify.harness.cpu import prepare_cpu
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case

SIZES = dict(hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(SIZES, vocab_size=17, num_key_value_heads=2, use_cache=False)
NEEDS_PICTURE = installed_libraries().meets("transformers<4.48")
KINDS = {
    "single": "llama/2",
    "shards": "llama/2/shards",
    "pickle": "llama/2/pickle",
    "fp32": "llama/2/fp32",
    "adapter": "lora/2",
}


def make_model(name):
    import transformers as hf

    hf.set_seed(0)
    ids = torch.arange(8).view(1, 8) + probe.rank()
    if name == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=4, patch_size=2))
        return model, dict(pixel_values=torch.randn(2, 3, 4, 4), labels=torch.arange(2))
    if name == "llava":
        vision, text = hf.CLIPVisionConfig(**SIZES, image_size=4, patch_size=2), hf.LlamaConfig(**TEXT)
        model = hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text))
        model.get_submodule(next(it for it, _ in model.named_modules() if "vision_tower" in it)).requires_grad_(False)
    elif name == "mixtral":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=11, num_experts_per_tok=11))
    elif name == "lora":
        model = lora_model(modules_to_save=["lm_head"], fan_in_fan_out=True)
    elif name == "ia3":
        import peft

        model = peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), peft.IA3Config())
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True))
    return model, dict(input_ids=ids, labels=ids)


def train_and_export(root, name, stage, precision):
    """Each step leaves a folder like Trainer's, with the export and the checkpoint."""
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    model, batch = make_model(name)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    engine = probe.build(Case(stage=stage, precision=precision), model, optimizer)
    for step in (1, 2):
        engine.backward(engine(**batch).loss)
        engine.step()
        engine.save_checkpoint(str(folder := root / name / str(step)))
        state = engine._zero3_consolidated_16bit_state_dict() if stage == 3 else model.state_dict()
        if probe.rank() == 0:
            plain, _ = make_model(name)
            plain.to(next(iter(state.values())).dtype).load_state_dict(state)
            plain.save_pretrained(folder)
            if name == "llama":
                plain.save_pretrained(folder / "shards", max_shard_size=3000)
                for kind in ("pickle", "fp32"):
                    (folder / kind).mkdir()
                torch.save(state, folder / "pickle" / "pytorch_model.bin")
                is_old = "output_file" in convert_zero_checkpoint_to_fp32_state_dict.__code__.co_varnames[:2]
                convert_zero_checkpoint_to_fp32_state_dict(
                    folder, folder / "fp32" / ("pytorch_model.bin" if is_old else "")
                )
            elif name in ("lora", "ia3"):
                plain.merge_and_unload().save_pretrained(folder / "merged")
        torch.distributed.barrier()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def work():
        ds_gradfix.apply()
        for run in [("llama", 3, "bf16"), ("lora", 2, "bf16"), ("mixtral", 1, "fp32"), ("vit", 0, "fp32")]:
            train_and_export(root, *run)
        train_and_export(root, "ia3", 2, "fp32")
        if not NEEDS_PICTURE:
            train_and_export(root, "llava", 3, "bf16")

    prepare_cpu()
    root = tmp_path_factory.mktemp("runs")
    on_ranks(work, seconds=300)
    return root


def files_of(folder):
    return [*folder.glob("*.safetensors"), *folder.glob("*.bin")]


def load(folder):
    from safetensors.torch import load_file

    files = (torch.load(path) if path.suffix == ".bin" else load_file(path) for path in files_of(folder))
    return {name: tensor for file in files for name, tensor in file.items()}


def rewritten(folder, copy, change):
    """Copies an export, with what `change` makes of its tensors. Each stays in its shard."""
    from safetensors.torch import load_file, save_file

    copy.mkdir()
    tensors = change({name: each.clone() for name, each in load(folder).items()})
    for path in folder.glob("*.index.json"):
        shutil.copy(path, copy)
    for path in files_of(folder):
        own = load_file(path) if "-of-" in path.name else tensors
        save = torch.save if path.suffix == ".bin" else save_file
        save({name: tensors[name].contiguous() for name in own if name in tensors}, copy / path.name)
    return copy


def faults(earlier, one, other):
    """Yields a change of an export, the kind of its finding, and the tensors that this must name."""
    yield lambda it: {**it, one: it[one].new_empty(0)}, "empty", {one}
    yield lambda it: {**it, one: earlier[one]}, "differs", {one}
    yield lambda it: {**it, one: it[other], other: it[one]}, "differs", {one, other}
    yield lambda it: {**it, one: it[one].flatten().roll(it[one].numel() // 2).view_as(it[one])}, "differs", {one}
    yield lambda it: {**it, one: it[one].flatten()}, "shape", {one}
    yield lambda it: {name: each for name, each in it.items() if name != one}, "missing", {one}


@pytest.mark.long
@pytest.mark.any_release
@pytest.mark.any_stack
@pytest.mark.parametrize("kind", KINDS)
def test_each_fault_is_named_in_each_kind_of_export(runs, kind, tmp_path):
    export, checkpoint = runs / KINDS[kind], runs.joinpath(*KINDS[kind].split("/")[:2])
    code, evidence = check(export, "--against", checkpoint)
    assert (code, evidence["verdict"], evidence["equal"]) == (0, "matches", len(load(export)))
    assert evidence["not_checked"].keys() == ({"frozen"} if kind == "adapter" else set())
    earlier = load(runs / KINDS[kind].replace("/2", "/1"))
    one, other = sorted(name for name in earlier if name.endswith(("q_proj.weight", "lora_B.weight")))
    for number, (change, finding, names) in enumerate(faults(earlier, one, other)):
        code, evidence = check(rewritten(export, tmp_path / str(number), change), "--against", checkpoint)
        found = {key: {name.replace(".default", "") for name in own} for key, own in evidence["findings"].items()}
        assert (code, found) == (1, {finding: names})


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("source", ["llama/2", "llama/2/fp32", "vit/2"])
def test_another_dtype_and_a_prefix_match_and_a_stale_tensor_still_shows(runs, source, dtype, tmp_path):
    def convert(tensors):
        return {f"module._orig_mod.{name}": each.to(getattr(torch, dtype)) for name, each in tensors.items()}

    checkpoint, earlier = runs.joinpath(*source.split("/")[:2]), load(runs / source.replace("/2", "/1"))
    assert check(rewritten(runs / source, tmp_path / "right", convert), "--against", checkpoint)[0] == 0
    name = min(name for name in earlier if name.endswith(("q_proj.weight", "classifier.weight")))
    stale = rewritten(runs / source, tmp_path / "stale", lambda it: convert({**it, name: earlier[name]}))
    assert check(stale, "--against", checkpoint)[1]["findings"] == {"differs": {f"module._orig_mod.{name}"}}


@pytest.mark.parametrize("source", ["llama/2", "llama/2/fp32"])
def test_no_rounding_is_allowed_for_where_there_was_none(runs, source, tmp_path):
    def nudge(tensors):
        weight = tensors["model.embed_tokens.weight"].view(-1)
        weight[weight.abs().argmax()] *= 1.01
        return tensors

    evidence = check(rewritten(runs / source, tmp_path / "it", nudge), "--against", runs / "llama/2")[1]
    assert evidence["findings"] == {"differs": {"model.embed_tokens.weight"}}


def test_a_tied_weight_may_stand_under_either_name_and_each_copy_is_compared(runs, tmp_path):
    export, first, second = runs / "llama/2/pickle", "model.embed_tokens.weight", "lm_head.weight"
    only_second = rewritten(export, tmp_path / "a", lambda it: {name: it[name] for name in it.keys() - {first}})
    assert check(only_second, "--against", runs / "llama/2")[0] == 0
    untied = rewritten(export, tmp_path / "b", lambda it: {**it, second: -it[second]})
    assert check(untied, "--against", runs / "llama/2")[1]["findings"] == {"differs": {second}}


@pytest.mark.any_stack
@pytest.mark.parametrize(
    ("model", "ending"),
    [
        ("mixtral", "experts.10.w3.weight"),
        ("vit", "query.weight"),
        pytest.param("llava", "gate_proj.weight", marks=pytest.mark.skipif(NEEDS_PICTURE, reason="needs a picture")),
    ],
)
def test_what_transformers_renames_on_save_is_compared(runs, model, ending, tmp_path):
    export = runs / model / "2"
    code, evidence = check(export, "--against", export)
    assert code == 0 and evidence["not_checked"].keys() <= {"renamed"}
    one, other = sorted(name for name in load(export) if name.endswith(ending))
    stale = rewritten(export, tmp_path / "stale", lambda it: {**it, one: load(runs / model / "1")[one]})
    (name,) = check(stale, "--against", export)[1]["findings"]["differs"]
    assert name in (one, one.replace(ending, "experts.gate_up_proj"))
    swapped = rewritten(export, tmp_path / "swapped", lambda it: {**it, one: it[other], other: it[one]})
    code, evidence = check(swapped, "--against", export)
    assert code != 0 and len(evidence["findings"].get("differs") or evidence["not_checked"]["unmatched"]) == 2


@pytest.mark.any_release
def test_every_tensor_of_a_healthy_run_is_read_and_none_is_accused(runs):
    for run in runs.iterdir():
        code, evidence = check(run)
        assert (code, evidence["not_checked"], len(evidence["checked"])) == (0, {}, 2), run


def test_a_merged_adapter_has_not_passed_and_a_forgotten_one_is_missing(runs, tmp_path):
    code, evidence = check(runs / "lora/2/merged", "--against", runs / "lora/2")
    assert (code, evidence["verdict"], len(evidence["not_checked"]["merged"])) == (2, "cannot tell", 6)
    unrounded = lora_model(fan_in_fan_out=True).unload().state_dict()
    base, table = {name: each.bfloat16() for name, each in unrounded.items()}, "transformer.wte.weight"
    wider = rewritten(runs / "lora/2/merged", tmp_path / "wider", lambda it: {**it, table: unrounded[table]})
    assert check(wider, "--against", runs / "lora/2")[1]["findings"] == {}
    bare = rewritten(
        runs / "lora/2/merged", tmp_path / "bare", lambda it: {**base, "lm_head.weight": it["lm_head.weight"]}
    )
    assert len(check(bare, "--against", runs / "lora/2")[1]["findings"]["missing"]) == 4


def test_a_merged_adapter_of_another_kind_is_no_difference(runs):
    code, evidence = check(runs / "ia3/2/merged", "--against", runs / "ia3/2")
    assert (code, evidence["verdict"], evidence["findings"]) == (2, "cannot tell", {})


def test_what_cannot_be_compared_is_listed_and_gives_no_all_clear(runs, tmp_path):
    name, export = "model.layers.0.mlp.up_proj.weight", runs / "llama/2"
    changes = {"transposed": torch.t, "int8": torch.Tensor.char, "fp8": lambda it: it.to(torch.float8_e4m3fn)}
    for kind, change in changes.items():
        changed = rewritten(export, tmp_path / kind, lambda it, change=change: {**it, name: change(it[name])})
        code, evidence = check(changed, "--against", export)
        assert (code, evidence["not_checked"], evidence["equal"]) == (2, {"converted": {name}}, len(load(export)) - 1)
    code, evidence = check(
        rewritten(export, tmp_path / "more", lambda it: {**it, "head": torch.ones(3)}), "--against", export
    )
    assert (code, evidence["not_checked"]) == (0, {"extra": {"head"}})


def test_an_earlier_or_another_model_differs_and_each_export_gets_a_row(runs, tmp_path):
    shutil.copytree(runs / "llama/2/shards", tmp_path / "torn")
    min((tmp_path / "torn").glob("*.safetensors")).unlink()
    exports = (runs / "llama/2", runs / "llama/1", tmp_path / "torn")
    code, text = check_text(*exports, "--against", runs / "llama")
    assert code == 1 and all(each in text for each in ("matches", "DIFFERS (differs)", "DIFFERS (missing)"))
    assert check(runs / "vit/2", "--against", runs / "llama/2")[0] != 0


def test_the_checkpoint_of_a_released_version_is_compared(tmp_path):
    prepare_cpu()
    checkpoint = ROOT / "tests" / "release-047412b"
    state = torch.load(checkpoint / "global_step2" / "mp_rank_00_model_states.pt", weights_only=False)["module"]
    torch.save(state, tmp_path / "right.bin")
    torch.save({**state, "bias": state["bias"].flip(0)}, tmp_path / "wrong.bin")
    assert check(tmp_path / "right.bin", "--against", checkpoint)[1]["equal"] == 2
    assert check(tmp_path / "wrong.bin", "--against", checkpoint)[1]["findings"] == {"differs": {"bias"}}
    code, text = check_text(tmp_path / "right.bin", "--against", ROOT / "tests" / "release-1376edb")
    assert code == 2 and "has no ds_gradfix.json" in text


def checkpoint_of(folder, fingerprints):
    folder.mkdir()
    torch.save({"ds_version": "0.20.4", "ds_config": {}, "global_steps": 1}, folder / "mp_rank_00_model_states.pt")
    weights = {name: TensorFingerprint("float32", each.tolist()) for name, each in fingerprints.items()}
    state_file.write(folder, state_file.Saved(1, {}, {"weights": weights}, [], False, None))
    return folder


def test_views_are_read_in_the_order_of_their_elements(tmp_path, monkeypatch):
    prepare_cpu()
    monkeypatch.setattr("ds_gradfix.folders.values._BLOCK", 50)
    monkeypatch.setattr("ds_gradfix.folders.values._SMALL_READ", 8)
    flat = torch.randn(999)
    views = {"t": flat[9:].view(30, 33).t(), "p": flat[:630].view(9, 7, 10).permute(1, 2, 0)[:, ::3], "s": flat[5]}
    views.update(e=flat[:20].expand(7, 20), parameter=torch.nn.Parameter(flat[100:333]))
    torch.save({"state_dict": views}, tmp_path / "views.pt")
    prints = {f"state_dict.{name}": fingerprint(each.contiguous()) for name, each in views.items()}
    assert check(tmp_path / "views.pt", "--against", checkpoint_of(tmp_path / "tag", prints))[1]["equal"] == 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_of_several_gib_is_streamed(tmp_path):
    """The file is sparse, so it takes no room."""
    prepare_cpu()
    count, tail = 3 * 2**28, torch.arange(40.0)
    header = json.dumps({"a.weight": {"dtype": "F32", "shape": [3, 2**28], "data_offsets": [0, 4 * count]}}).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(4 * (count - len(tail)), 1)
        file.write(tail.numpy().tobytes())
    checkpoint = checkpoint_of(tmp_path / "tag", {"a.weight": fingerprint(tail, count - len(tail))})
    code, text, peak = check_in_own_process(path, "--against", checkpoint)
    assert code == 0 and peak < 1024, text
