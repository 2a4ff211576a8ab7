import shutil
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fit.check.environment import kept_variables, variable_findings, visible_rig
from fit.check.shell.invocation import read_script, read_words
from fit.hardware.gpu_spec import describe_cards
from fit.hardware.rig import Host, Rig
from fit.launch import NumaPolicy
from gguf_tools.errors import InputError

RIG = Rig(describe_cards(["RTX 4090", "P40", "RTX 3060"]).gpus, Host(2**36, 50, 6))


def read(text):
    return read_script(text, {"HOME": "/home/me"}, "/scripts")


def codes(text):
    return [finding.code for finding in read(text).findings]


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -m a.gguf \\\n  -c 4096 # a comment",
        "M='my model.gguf'; N=4\nllama-server -m \"$M\" -np ${N} -a $M",
        'ARGS="-c 4096  -np 2"\nARGS+=" --jinja"\nllama-server $ARGS ${MORE:-} "$@"',
        'A=(-m "a b"  # why\n  -c 1)\nA+=(--jinja)\nllama-server "${A[@]}"',
        ': "${CTX:=2048}"\nllama-server -c $CTX -m ${1:-~/a.gguf} ${CTX:+--jinja} ${NONE:+--no}',
        "K=32\nllama-server -c $((K * 1024)) -b $(( ($K + 32) / 2 ))",
        "llama-server -ot 'blk\\.(1|2)\\.=CPU' -ot \"a\\.b\\$\\\\=CPU\" -ot c\\\\.d\\|e=CPU -r ''",
        'llama-server --chat-template-kwargs \'{"a": true}\' -a "it\'s (new)" 2>&1 </dev/null | cat',
        "cat >/dev/null <<EOF\nllama-server -m it's\nEOF\nstart() {\n  local n=3\n  llama-server -np $n\n}\nstart",
        "if true; then llama-server -m a#b & fi; wait",
    ],
)
def test_words_are_those_that_bash_passes(text):
    printer = "llama-server() { printf '%s\\0' \"$@\"; }\n"
    bash = [shutil.which("bash"), "-c", printer + text]
    passed = subprocess.run(bash, env={"HOME": "/home/me", "PATH": "/bin"}, capture_output=True, text=True, check=True)
    assert list(read(text).args) == passed.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "start",
    [
        "exec ./build/bin/llama-server",
        "pkill llama-server; echo llama-server -m b\nnohup sudo -E nice -n 5 /opt/llama-server",
        'BIN="$HOME/llama.cpp/llama-server"\n"$BIN" --version\n"$BIN"',
        '"$SERVER"',
        "docker run --name llama-server --gpus all ghcr.io/ggml-org/llama.cpp:server-cuda",
    ],
)
def test_the_command_is_found_behind_wrappers(start):
    assert read(f"{start} -m a > log 2>&1 &").args == ("-m", "a")


@pytest.mark.parametrize(
    "text",
    [
        "@echo off\r\nrem it's mine\r\nset model=C:\\m\\a b.gguf\r\n"
        'llama-server.exe -m "%MODEL%" ^\r\n  -ot "k\\.(1|2)=CPU"',
        "$model = \"C:\\m\\a b.gguf\"\r\n& .\\llama-server.exe -m $model `\r\n  -ot 'k\\.(1|2)=CPU'\r\n",
    ],
)
def test_windows_scripts(text):
    assert read(text).args == ("-m", "C:\\m\\a b.gguf", "-ot", "k\\.(1|2)=CPU")


@pytest.mark.parametrize(
    ("prefix", "policy"),
    [
        ("numactl --interleave=all", NumaPolicy("interleave")),
        ("numactl -N1 -m1", NumaPolicy("bind", (1,))),
        ("numactl --cpunodebind 0-1,3 --", NumaPolicy("bind", (0, 1, 3))),
        ("nice", NumaPolicy()),
    ],
)
def test_numactl(prefix, policy):
    assert read(f"{prefix} llama-server -m 0").numa == policy
    assert read_words(f"{prefix} llama-server -m 0".split()).numa == policy


def test_only_exported_variables_reach_the_server():
    invocation = read("export A=1 B=2\nGGML_CUDA_P2P=1\nC=3; export C\nunset B\nD=4 env E=5 llama-server -m a")
    assert invocation.variables == {"A": "1", "C": "3", "D": "4", "E": "5"}
    assert "GGML_CUDA_P2P is not exported" in invocation.findings[0].message


def test_the_scripts_own_folder_is_known():
    invocation = read('DIR="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\ncd $DIR\ncd bin\nllama-server -m "$DIR/a"')
    assert (invocation.args, invocation.directory) == (("-m", "/scripts/a"), "/scripts/bin")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("llama-server \\\r\n -c 1\r\n", "script-crlf"),
        ("llama-server \\ \n -c 1", "broken-continuation"),
        ("llama-server -c 1 \\\n # -np 2 \\\n --jinja", "broken-continuation"),
        ("llama-server -c 1 $(cat flags)", "unknown-value"),
        ("llama-server -c 1\nllama-server -c 2", "several-commands"),
        ("source ./env\nllama-server -c 1", "script-not-run"),
    ],
)
def test_what_is_doubtful_is_reported(text, code):
    assert (read(text).args, codes(text)) == (("-c", "1"), [code])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("echo hello", "no llama-server command"),
        ("\nllama-server -m 'a", "line 2"),
        ("A=(1 2", "not closed"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 60, "too large"),
        ("A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60, "too large"),
        ("echo " + "$(" * 5000, "not closed"),
        ("GGUF\0\0", "not a text file"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_dead_variables_are_named_and_dropped():
    dead = {"LLAMA_SET_ROWS": "1", "GGML_CUDA_FORCE_MMQ": "1", "LLAMA_ARG_MLOCK": "1"}
    live = {"LD_PRELOAD": "libjemalloc.so", "GGML_CUDA_P2P": "1"}
    variables = dead | live | {"LLAMA_ARG_PORT": "1", "LLAMA_API_KEY": "x", "DB_URL": "x"}
    assert [finding.message.split()[0] for finding in variable_findings(variables, RIG)] == list(dead)
    assert kept_variables(variables) == live


@pytest.mark.parametrize(("mask", "cards"), [("2,0", ["3060", "4090"]), ("1,7,0", ["P40"]), ("", [])])
def test_a_mask_renumbers_the_cards(mask, cards):
    gpus = visible_rig(RIG, {"CUDA_VISIBLE_DEVICES": mask}).gpus
    assert [(gpu.name, gpu.card.name.split()[1]) for gpu in gpus] == [(f"CUDA{i}", x) for i, x in enumerate(cards)]


PIECES = ["llama-server ", "-m ", "A=", "$A", "${A", ":-", "[@]", "}", "$(", "$((", "(", ")", "'", '"', "`", "\\", "\n"]
PIECES += [
    " ",
    "<<E",
    ">",
    "&",
    ";",
    "#",
    "export ",
    "set ",
    "cd ",
    "%A%",
    "^",
    "\r",
    "numactl -N",
    "1",
    "**",
    "~",
    "if ",
]


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=14).map("".join))
def test_any_text_is_read_or_refused(text):
    with suppress(InputError):
        assert all("\0" not in word for word in read(f"{text}\nllama-server {text}").args)
