"""`serve --keep-conversations`, on real servers."""

import contextlib
import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from fit.engine import Engine
from gguf_tools.errors import InputError
from runtime.serve.conversations.keeping import keeping
from runtime.serve.conversations.prompt_log import prompts_in, with_prompt
from runtime.serve.conversations.store import Store, UnusableError, open_store
from runtime.serve.endpoint import private_endpoint
from runtime.serve.engines import keeping_flags, llama_server_process
from runtime.serve.server import listening
from tests.loading import write_adapter
from tests.presets import small_plan
from tests.serving import Server, say, serve

SAMPLE = Path(__file__).parent / "samples" / "conversations"
OPTIONS = ("--ctx", "1024", "--threads", "1", "--cache-ram", "256MiB", "--keep-conversations")
TOPICS = ("ab cd", "ef gh", "ij kl")


def opening(topic):
    return [{"role": "user", "content": f"{topic} " * 60}]


def take_turns(server, conversations, key="none", model="any"):
    """Return each conversation after one more turn, and how many tokens of each prompt were reused."""
    longer, reused = [], []
    for messages in conversations:
        reply = server.client(key).chat.completions.create(model=model, messages=messages, max_tokens=6, temperature=0)
        answer = {"role": "assistant", "content": reply.choices[0].message.content}
        longer.append([*messages, answer, {"role": "user", "content": "go on"}])
        reused.append(reply.usage.prompt_tokens_details.cached_tokens)
    return longer, reused


def stored_files(home):
    return sorted(home.glob("cache/conversations/*/states/*"))


@pytest.mark.parametrize(("family", "parallel"), [("plain", 2), ("recurrent", 1), ("swa", 1)])
def test_a_restart_reuses_as_much_as_no_restart(tiny_model, either_engine, family, parallel):
    """There are more conversations than slots, so some are only in RAM. The second run touches none of them."""
    options = (tiny_model(family), *either_engine, "--parallel", parallel, *OPTIONS)
    with serve(*options[:-1]) as server:
        begun, _ = take_turns(server, map(opening, TOPICS))
        expected, expected_reuse = take_turns(server, begun)
    with serve(*options) as server:
        take_turns(server, map(opening, TOPICS))
    with serve(*options) as server:
        assert "Restored" in server.log
    with serve(*options) as server:
        continued, reuse = take_turns(server, begun)
    assert min(expected_reuse) > 100
    assert reuse == expected_reuse
    assert continued == expected


def test_files_are_private_and_a_damaged_or_stale_one_is_skipped(tiny_model, either_engine, rigfit_home, tmp_path):
    model = shutil.copy(tiny_model("plain"), tmp_path)
    with serve(model, *either_engine, *OPTIONS) as server:
        begun, _ = take_turns(server, map(opening, TOPICS[:2]))
    for path in (rigfit_home / "cache" / "conversations").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    first, _ = stored_files(rigfit_home)
    with first.open("r+b") as file:
        file.seek(first.stat().st_size // 2)
        file.write(b"damage")
    with serve(model, *either_engine, *OPTIONS) as server:
        assert "damaged" in server.log
        assert [reused > 100 for reused in sorted(take_turns(server, begun)[1])] == [False, True]
    os.utime(model, (0, 0))
    with serve(model, *either_engine, *OPTIONS, "--cache-type", "q8_0") as server:
        assert "another model file, cache type" in " ".join(server.log.split())
        assert take_turns(server, begun[:1])[1] == [0]


def test_llama_server_reuses_what_was_computed_with_an_adapter(tiny_model, llama_server, tmp_path):
    adapter = write_adapter(tmp_path / "lora.gguf", "blk.0.attn_output.weight")
    options = (tiny_model("plain"), "--llama-server", llama_server, "--lora", adapter, "--parallel", 2, *OPTIONS)
    with serve(*options) as server:
        begun, _ = take_turns(server, map(opening, TOPICS))
    with serve(*options) as server:
        assert min(take_turns(server, begun)[1]) > 100


def test_a_stop_during_a_reply_keeps_what_the_python_engine_had_computed(tiny_model):
    options = (tiny_model("plain"), "--engine", "python", *OPTIONS, "--ctx", "8192")
    with serve(*options) as server:
        stream = say(server.client(), "ab cd " * 60, max_tokens=8000, stream=True)
        next(stream)
    stream.close()
    with serve(*options) as server:
        assert say(server.client(), "ab cd " * 60).usage.prompt_tokens_details.cached_tokens > 100


@contextlib.contextmanager
def behind_a_router(llama_server, model, store, folder, findings):
    flags = keeping_flags(store, Engine())
    lines = [f"{flag.removeprefix('--')} = {value}" for flag, value in zip(flags[::2], flags[1::2], strict=True)]
    ini = folder / "models.ini"
    ini.write_text("\n".join(["[one]", f"model = {model}", "c = 1024", "np = 1", "t = 1", *lines, ""]))
    endpoint = private_endpoint()
    env = {**os.environ, "LLAMA_CACHE": str(folder), "HF_HOME": str(folder)}
    router_flags = ["--models-preset", str(ini), "--offline"]
    spec = llama_server_process(
        llama_server, Engine(), router_flags, endpoint, env, small_plan(model).launch.settings.numa
    )
    with listening(spec, endpoint, lambda line: None) as child:
        server = Server(None, None, f"{endpoint.url}/v1")
        say(server.client(endpoint.key), model="one")
        with keeping(store, child, endpoint, Engine(), findings.append, model="one"):
            yield lambda conversations: take_turns(server, conversations, endpoint.key, "one")


def test_a_routers_model_keeps_the_latest_that_fit_the_limit(tiny_model, llama_server, rigfit_home, tmp_path):
    model, findings = tiny_model("plain"), []
    with open_store("one", {}) as store:
        with behind_a_router(llama_server, model, store, tmp_path, findings) as turns:
            begun, _ = turns(map(opening, TOPICS))
        sizes = [path.stat().st_size for path in stored_files(rigfit_home)]
        assert len(sizes) == 3
        smaller = replace(store, most_bytes=sum(sizes) * 5 // 6)
        with behind_a_router(llama_server, model, smaller, tmp_path, findings):
            pass
        assert any("over the limit" in finding.message for finding in findings)
        with behind_a_router(llama_server, model, store, tmp_path, findings) as turns:
            assert [reused > 100 for reused in turns(begun)[1]] == [False, True, True]


def test_two_servers_cannot_share_a_store():
    with open_store("one", {}), pytest.raises(InputError, match="Another server"), open_store("one", {}):
        pass


def test_the_first_format_still_opens():
    stored = json.loads((SAMPLE / "index.json").read_text())
    assert Store(SAMPLE, stored["identity"]).read().model_dump() == stored


@pytest.mark.parametrize(("text", "words"), [('{"format": 2}', "newer"), ('{"format": 1', "damaged"), ("", "damaged")])
def test_an_index_that_cannot_be_read_says_why(tmp_path, text, words):
    (tmp_path / "index.json").write_text(text)
    with pytest.raises(UnusableError, match=words):
        Store(tmp_path, {}).read()


@pytest.mark.parametrize(
    ("logged", "prompts"),
    [("[INST] Hi", ["[INST] Hi"]), ("[\n  4,\n  5\n]", [[4, 5]]), ('[\n  "a",\n  [\n 4\n]\n]', ["a", [4]]), ("", [])],
)
def test_a_logged_request_gives_its_prompts(logged, prompts):
    assert prompts_in(logged) == prompts


def test_a_prompt_replaces_those_that_it_continues():
    assert with_prompt(["One. Two.", "One. Other."], "One. Two. Three.") == ["One. Two. Three.", "One. Other."]
