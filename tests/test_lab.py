import re
import subprocess

import pytest

from lab import cache


def test_stand_in_cards_are_listed_with_their_sizes(llama_server, standin_env):
    env = standin_env([("RTX 3090", 600), ("RTX 3090", 24000)])
    listed = subprocess.run([llama_server, "--list-devices"], env=env, capture_output=True, text=True, check=True)
    cards = re.findall(r"(CUDA\d): (.*) \(\d+ MiB, (\d+) MiB free\)", listed.stdout)
    assert cards == [("CUDA0", "RTX 3090", "600"), ("CUDA1", "RTX 3090", "24000")]


def test_the_old_server_has_the_other_dialect(llama_server, old_llama_server):
    new, old = (
        subprocess.run([server, "--help"], capture_output=True, text=True, check=True).stdout
        for server in (llama_server, old_llama_server)
    )
    assert "--load-mode" in new
    assert "--load-mode" not in old


def test_a_step_is_repeated_if_it_was_interrupted_and_only_then(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path)

    def interrupted(folder):
        folder.mkdir()
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.made("thing", interrupted)
    assert list(cache.made("thing", lambda folder: folder.mkdir()).iterdir()) == []
    assert cache.made("thing", interrupted) == tmp_path / "thing"
