"""Regenerates ds_gradfix/compat/config_keys.txt from the sources of every tested release.

    python scripts/config_keys.py [RELEASE ...]

Given releases, it reads only those, and takes the others from the table as it stands.
It reads the sources without importing them, and installs a release into the cache if it is missing.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from maintenance.releases import install_release

from ds_gradfix.compat.config_keys import SECTION_ALIASES, TABLE
from ds_gradfix.versions import tested_releases, within

# These pydantic models each describe a section of the config.
MODELS = {
    "DeepSpeedZeroConfig": "zero_optimization",
    "DeepSpeedZeroOffloadOptimizerConfig": "zero_optimization.offload_optimizer",
    "DeepSpeedZeroOffloadParamConfig": "zero_optimization.offload_param",
    "DeepSpeedFP16Config": "fp16",
    "DeepSpeedBF16Config": "bf16",
    "TensorBoardConfig": "tensorboard",
    "WandbConfig": "wandb",
    "CSVConfig": "csv_monitor",
    "TPTrainingConfig": "tensor_parallel",
}
# DeepSpeed reads other keys by hand, from these variables. Each holds a section, and "" is the whole config.
VARIABLES = {
    "param_dict": "",
    "_param_dict": "",
    "ds_config": "",
    "fp16_dict": "fp16",
    "data_types_params": "data_types",
    "act_chkpt_config_dict": "activation_checkpointing",
    "flops_profiler_dict": "flops_profiler",
}
# All keys of these sections are found. The other sections are left free-form.
SECTIONS = {*MODELS.values(), *VARIABLES.values(), "optimizer", "scheduler", "torch_autocast"}
# In these files param_dict also stands for a section, so only the named functions see the top level.
MIXED = {
    "module_inject/auto_ep_config.py": (),
    "elasticity/config.py": (),
    "compression/config.py": ("get_compression_config",),
    "runtime/data_pipeline/config.py": ("get_data_efficiency_enabled", "get_curriculum_enabled_legacy"),
    "runtime/model_checkpointing/config.py": ("get_checkpoint_config",),
    "autotuning/config.py": ("__init__",),
}
SECTION_READERS = ("get_sparse_attention_mode", "get_sparse_attention_type")
OTHER_READERS = ("__init__.py", "runtime/determinism.py", "elasticity/elasticity.py")

Names = dict[str, set[str]]
parse = functools.cache(ast.parse)  # Most files stay the same from one release to the next.


def constants_in(tree: ast.Module) -> Names:
    return {
        target.id: {node.value.value}
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        for target in node.targets
        if isinstance(target, ast.Name)
    }


def strings(node: ast.expr, names: Names) -> set[str]:
    if isinstance(node, (ast.List, ast.Tuple)):
        return {text for item in node.elts for text in strings(item, names)}
    if isinstance(node, ast.Constant):
        return {node.value} if isinstance(node.value, str) else set()
    return names.get(getattr(node, "id", ""), set())


def access(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The dict and the key in d[k], k in d, d.get(k) and get_..._param(d, k)."""
    if isinstance(node, ast.Subscript):
        return node.value, node.slice
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
        holder = node.comparators[0]
        is_keys = isinstance(holder, ast.Call) and getattr(holder.func, "attr", "") == "keys"
        return holder.func.value if is_keys else holder, node.left
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "get" and node.args:
        return node.func.value, node.args[0]
    if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("_param") and len(node.args) > 1:
        return node.args[0], node.args[1]
    return None


def paths(node: ast.AST, names: Names, variables: dict[str, str]) -> set[str]:
    if isinstance(node, (ast.Name, ast.Attribute)):
        name = node.id if isinstance(node, ast.Name) else node.attr
        return {variables[name]} if name in variables else set()
    if not (found := access(node)):
        return set()
    sections = {SECTION_ALIASES.get(each, each) for each in paths(found[0], names, variables)} & SECTIONS
    return {f"{section}.{key}".lstrip(".") for section in sections for key in strings(found[1], names)}


def keys_read_by(function: ast.FunctionDef, names: Names, variables: dict[str, str]) -> Iterator[str]:
    names = dict(names)
    for argument, default in zip(reversed(function.args.args), reversed(function.args.defaults)):
        names[argument.arg] = strings(default, names)
    for node in ast.walk(function):
        if isinstance(node, (ast.For, ast.comprehension)) and isinstance(node.target, ast.Name):
            names[node.target.id] = strings(node.iter, names)
        if isinstance(node, ast.Call) and [getattr(each, "id", "") for each in node.args[:1]] == ["param_dict"]:
            # This is a getter that takes the config and a key, like that of the two communication types.
            yield from (key for each in node.args[1:2] for key in strings(each, names))
    for node in ast.walk(function):
        if access(node):
            yield from paths(node, names, variables)


def fields_of(model: ast.ClassDef) -> Iterator[str]:
    for field in model.body:
        if isinstance(field, ast.AnnAssign):
            aliases = [each.value.value for each in getattr(field.value, "keywords", ()) if each.arg == "alias"]
            yield from (f"{MODELS[model.name]}.{name}" for name in (field.target.id, *aliases))


def keys_of(package: Path) -> Iterator[str]:
    shared: Names = defaultdict(set)
    for path in package.rglob("constants.py"):
        for name, values in constants_in(parse(path.read_bytes())).items():
            shared[name] |= values
    for path in [*package.rglob("*config.py"), *(package / name for name in OTHER_READERS)]:
        file = path.relative_to(package).as_posix()
        if not path.exists() or file.startswith("inference/"):
            continue
        tree, beside = parse(path.read_bytes()), path.with_name("constants.py")
        names = {
            **shared,
            **(constants_in(parse(beside.read_bytes())) if beside.exists() else {}),
            **constants_in(tree),
        }
        variables = {**VARIABLES, "config": ""} if file == "__init__.py" else VARIABLES
        for node in (each for top in tree.body for each in (top, *getattr(top, "body", ()))):
            if isinstance(node, ast.ClassDef) and node.name in MODELS:
                yield from fields_of(node)
            elif isinstance(node, ast.FunctionDef) and node.name in MIXED.get(file, (node.name,)):
                yield from () if node.name in SECTION_READERS else keys_read_by(node, names, variables)


def main() -> None:
    releases = tested_releases()
    found = defaultdict(list)
    stored = [line.partition(" ") for line in TABLE.read_text(encoding="ascii").splitlines()[1:]]
    for release in releases:
        if release in (sys.argv[1:] or releases):
            keys = set(keys_of(install_release(release) / "deepspeed"))
        else:
            keys = {key for key, _, bounds in stored if within(release, bounds)}
        for key in keys:
            found[key].append(release)
    lines = ["# Written by scripts/config_keys.py: a key, and its releases unless all have it."]
    for key, (first, *later) in sorted(found.items()):
        last = later[-1] if later else first
        bounds = []
        if first != releases[0]:
            bounds.append(f">={first}")
        if last != releases[-1]:
            bounds.append(f"<={last}")
        lines.append(f"{key} {','.join(bounds)}".rstrip())
    TABLE.write_text("\n".join(lines) + "\n", encoding="ascii")
    print(f"{len(found)} keys from {len(releases)} releases")


if __name__ == "__main__":
    main()
