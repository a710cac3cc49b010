"""The manual's commands and snippets run, and the links, paths, flags and messages that it names exist.

A `text` block shows lines that the command before it prints, in order. There and in quotes, "..." is any text.
A snippet that begins with "# In FOLDER/" is a module of that package.
"""

import ast
import json
import re
import shlex
import subprocess
import sys
from dataclasses import fields, replace
from functools import partial

import pytest
from helpers import CPU, ROOT, all_warnings, free_port, on_ranks, run_command, train

import ds_gradfix
from ds_gradfix import configs, plan
from ds_gradfix.audit.checks import CHECKS
from ds_gradfix.callbacks import auditor
from ds_gradfix.cli import main
from ds_gradfix.integrations import INTEGRATIONS
from ds_gradfix.run_info import Family, Run
from ds_gradfix.runtime import chains
from ds_gradfix.runtime.lifecycle import read_settings
from ds_gradfix.settings import Settings
from ds_gradfix.verify.replay.case import Case

MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("patches/*.md")), *ROOT.glob(".github/*/*.md")]
SOURCES = [
    path for folder in ("ds_gradfix", "scripts", "examples", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)
# These shell scripts hand their flags to the programs listed here.
FLAGS_DEFINED_IN = {
    "scripts/test": "tests/conftest.py",
    "scripts/demo": "examples/trainer_lora.py",
    "scripts/setup": "scripts/setup",
    ".ci/run": "scripts/ci_runs.py",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def pattern_of(quote):
    return ".*".join(map(re.escape, quote.split("...")))


def assert_shows(output, shown):
    lines = iter(output.splitlines())
    for line in shown.splitlines():
        assert line == "..." or any(re.fullmatch(pattern_of(line), each) for each in lines), f"{line}\n\n{output}"


def commands_in(page):
    """Yields each line of the shell blocks as its variables, its words, and the output that the page shows."""
    sections = read(page).split("\n## ")
    blocks = [block for section in sections for block in (*FENCE.findall(section), ("", ""))]
    for (language, body), (next_language, next_body) in zip(blocks, blocks[1:]):
        for line in body.splitlines() if language == "sh" else ():
            words, variables = shlex.split(line, comments=True), {}
            while "=" in words[0]:
                variables.update([words.pop(0).split("=", 1)])
            yield variables, words, next_body if next_language == "text" else ""


def snippets_in(page):
    return [body for language, body in FENCE.findall(read(page)) if language == "python"]


def run_snippet(code):
    folder = re.match(r"# In (\S+)/\n", code)
    names = {"__name__": "snippet", "__package__": folder and folder[1].replace("/", ".")}
    exec(code, names)
    return names


def contributed(name):
    """Returns what a snippet of the contributing page defines under this name."""
    (code,) = (each for each in snippets_in("CONTRIBUTING.md") if re.search(rf"^(class )?{name}\b", each, re.M))
    return run_snippet(code)[name]


def help_of(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    return capsys.readouterr().out.partition("examples:")[0]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def test_links_and_anchors_resolve():
    def anchors(page):
        titles = re.findall(r"^#+ (.+)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_paths_that_the_docs_name_exist():
    bases = (ROOT, ROOT / "ds_gradfix")
    folders = {path.name for base in bases for path in base.iterdir() if path.is_dir()}
    paths = {span for page in PAGES for span in code_spans(page) if re.fullmatch(r"[\w.*-]+/[\w./*-]*", span)}
    ours = {path for path in paths if path.split("/")[0] in folders}
    ours |= {span for page in MANUAL for span in code_spans(page) if re.fullmatch(r"[\w./]+\.py|[a-z_]+/", span)}
    assert len(ours) > 30
    assert [path for path in ours if not any(any(base.glob(path.rstrip("/"))) for base in bases)] == []


def test_the_pages_that_the_source_names_exist():
    named = {page for path in SOURCES for page in re.findall(r"docs/[\w-]+\.md", read(path))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@each_page(MANUAL)
def test_commands_name_real_scripts_flags_and_variables(page, capsys, monkeypatch):
    inline = (span for span in code_spans(page) if re.match(r"(python|ds-gradfix|scripts/\w+|\.ci/run) ", span))
    for variables, words, _ in [*commands_in(page), *(({}, span.split(), "") for span in inline)]:
        program, *arguments = words[1:] if words[0] == "python" else words
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            read_settings({})
        if program == "ds-gradfix":
            known = flags_in(help_of(capsys, *(each for each in arguments[:1] if not each.startswith("-"))))
        elif "/" in program:
            assert (ROOT / program).is_file()
            known = set(re.findall(r'"(--[a-z-]+)"', read(FLAGS_DEFINED_IN.get(program, program))))
        else:
            assert program in {"pip", "source", "export", "deepspeed", "torchrun", "accelerate"}
            continue
        assert flags_in(" ".join(arguments)) <= known, words
        assert all((ROOT / each).exists() for each in arguments if each.startswith(("tests/", "examples/"))), words
        if "-m" in arguments:
            assert f'"{arguments[arguments.index("-m") + 1]}: ' in read("pyproject.toml"), words


def test_troubleshooting_quotes_messages_as_the_source_has_them():
    def template(node):
        return "".join(
            part.value if isinstance(part, ast.Constant) else "{}" for part in getattr(node, "values", [node])
        )

    nodes = (node for path in ROOT.glob("ds_gradfix/**/*.py") for node in ast.walk(ast.parse(read(path))))
    strings = (each for each in nodes if isinstance(each, ast.JoinedStr) or isinstance(getattr(each, "value", 0), str))
    messages = "\n".join(map(template, strings))
    quotes = re.findall(r'^\| "(.+?)" \|', read("docs/troubleshooting.md"), re.M)
    assert len(quotes) > 20 and [each for each in quotes if not re.search(pattern_of(each), messages)] == []


def documented_words():
    return {word for span in code_spans("docs/reference.md") for word in re.findall(r"[\w-]+", span)}


def test_the_reference_has_every_public_name(capsys):
    records = (Settings, ds_gradfix.StepRecord, ds_gradfix.AuditRecord, ds_gradfix.Finding, ds_gradfix.Status)
    commands = re.search(r"{([a-z,]+)}", help_of(capsys))[1].split(",")
    names = {*ds_gradfix.__all__, *configs.__all__, *commands, *(each.name for each in (*INTEGRATIONS, *CHECKS))}
    names |= {each.name for record in records for each in fields(record)}
    names |= {flag for command in commands for flag in flags_in(help_of(capsys, command))} - {"--help"}
    assert names - documented_words() == set()


@pytest.mark.slow
def test_the_tutorial_and_the_guides_run_as_shown(tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    address = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    for variables, words, shown in commands_in("docs/tutorial.md"):
        if words[0] == "torchrun":
            # The shell joins the two streams in the order in which a reader sees them.
            done = run_command("sh", "-c", f"{shlex.join(words)} 2>&1", cwd=tmp_path, **CPU, **address, **variables)
            assert done.returncode == 0, done.stdout
            assert_shows(done.stdout, shown)
    for _, words, shown in [*commands_in("docs/tutorial.md"), *commands_in("docs/guides.md")]:
        if words[0] == "ds-gradfix" and words[1] != "verify":  # tests/cli/test_verify_command.py runs that one.
            assert main(words[1:]) == (1 if words[1] == "diff" else 0)
            assert_shows(capsys.readouterr().out, shown)
    assert (tmp_path / "build" / "run.png").exists()

    def keys(*command):
        found = set()
        main([*command, "--json"])
        json.loads(capsys.readouterr().out, object_hook=found.update)
        return found

    found = keys("check", "build/checkpoints") | keys("diff", "build/stock", "build/repaired")
    assert (found | keys("report", "build/stock")) - documented_words() - set(ds_gradfix.status().patches) == set()


@pytest.mark.slow
def test_the_demo_prints_the_finding_in_the_readme():
    (shown,) = (body for language, body in FENCE.findall(read("README.md")) if language == "text")
    done = run_command(sys.executable, "examples/trainer_audit.py", seconds=600)
    assert done.returncode == 0, done.stderr
    assert_shows(done.stdout, shown)


@pytest.mark.slow
@each_page([page for page in MANUAL if snippets_in(page)])
def test_snippets_run(page):
    for code in snippets_in(page):
        if "ds_gradfix.apply(" in code:  # That must not reach the other tests.
            subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=120)
        elif "forward[" not in code:  # Those need a capture, and test_incidents_under_trainer.py runs them on one.
            run_snippet(code)


@pytest.mark.slow
@pytest.mark.any_release
def test_the_contributed_scenarios_prove_the_contributed_patch(release):
    (affected,) = contributed("PATCH").affects
    for scenario in contributed("SCENARIOS"):
        if scenario.runner:  # Ranks that are already running cannot import a snippet.
            scenario = replace(scenario, runner=partial(scenario.runner, reusable=False))
        assert scenario.run(None).verdict == ("wrong" if affected.covers(release) else "right")
        assert scenario.run({}).verdict == "right"


def test_the_contributed_rows_stop_and_switch(monkeypatch):
    monkeypatch.setattr(plan, "PATCHES", contributed("ROWS"))
    config = {"zero_optimization": {"stage": 1, "overlap_comm": True}}
    run = Run("0.18.9", Family.ZERO12, stage=1, optimizer="lamb", config=config)
    assert [(each.state, each.stops) for each in plan.plan("0.18.9", run, Settings())] == [
        ("unsupported", True),
        ("active", False),
    ]


@pytest.mark.slow
def test_the_contributed_callback_warns(monkeypatch):
    monkeypatch.setattr(chains, "CALLBACKS", (contributed("ZeroNorm"), *chains.CALLBACKS))
    assert all_warnings(train, Case(zero_loss_at=1)) == ["Step 2 had no gradient."]


@pytest.mark.slow
def test_the_contributed_check_passes_and_finds(monkeypatch):
    def work():
        ds_gradfix.apply()
        trainee = train(Case(stage=2, clip=1.0, steps=1))
        passed = ds_gradfix.last_audit(trainee.engine).passed
        trainee.engine.optimizer.clip_grad = 2.0
        trainee.step(1)
        return passed[-1], [each.kind for each in ds_gradfix.last_audit(trainee.engine).findings]

    monkeypatch.setattr(auditor, "CHECKS", (*CHECKS, contributed("LimitCheck")))
    assert on_ranks(work) == ("limit", ["limit"])
