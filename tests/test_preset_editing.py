"""`rigfit plan PRESET` changes what is named, and keeps all else."""

import tomllib

import pytest

from runtime.presets.editing import edited
from runtime.presets.store import open_preset

RIG = ("--gpu", "RTX 3090", "--ram", "32GiB", "--cores", "6", "--no-verify")
AGAIN = ("--save", "mine", "--force")


@pytest.fixture
def path(cli, rigfit_home):
    options = ("--ctx", "8k", "--cache-type", "q8_0", "--temperature", "0.6", "--extra", "--reasoning off --metrics")
    assert cli("plan", "example:llama-3-8b", *RIG, *options, "--save", "mine").returncode == 0
    path = rigfit_home / "presets" / "mine.toml"
    text = path.read_text().replace("[sampling]", "# From the model's card.\n[sampling]")
    text = text.replace("temperature = 0.6", "temperature = 0.6  # not 0.7\ntop_k = 20")
    path.write_text(text.replace("context = 8192", "context = 8192  # enough", 1))
    return path


def test_a_new_context_keeps_the_rest(path, cli):
    before = open_preset("mine")
    assert cli("plan", "mine", "--ctx", "4k", *AGAIN).returncode == 0
    after = open_preset("mine")
    assert after.launch.settings.context == 4096
    assert after.launch.settings.cache_k == "q8_0"
    assert after.sampling == {"temperature": 0.6, "top_k": 20}
    assert after.launch.extra_args == before.launch.extra_args
    assert after.rig == before.rig
    for kept in ("# From the model's card.\n[sampling]", "temperature = 0.6  # not 0.7", "context = 4096  # enough"):
        assert kept in path.read_text()


def test_planning_a_preset_leaves_its_file_alone(path, cli):
    before = path.read_bytes()
    assert "-c 4096" in cli("plan", "mine", "--ctx", "4k", env={"COLUMNS": "400"}).stdout
    assert cli("plan", "mine", "--ctx", "4k", "--save", "mine").returncode == 2
    assert cli("plan", "mine", "--gpu", "none", "--ram", "1GiB", *AGAIN).returncode == 1
    assert path.read_bytes() == before


def test_one_rig_option_keeps_the_rest_of_the_rig(path, cli):
    assert cli("plan", "mine", "--ram", "64GiB", "--save", "copy").returncode == 0
    copy, original = open_preset("copy"), open_preset("mine")
    assert copy.rig.host.ram_bytes == 2 * original.rig.host.ram_bytes
    assert copy.rig.host.cores == 6
    assert copy.rig.gpus == original.rig.gpus
    assert "# not 0.7" in copy.path.read_text()


def test_sampling_and_flags_change_without_a_new_plan(path, cli):
    path.write_text(path.read_text().replace("\nthreads = 6", "\nthreads = 5"))
    assert cli("plan", "mine", "--top-k", "40", "--extra", "--reasoning on", *AGAIN).returncode == 0
    after = open_preset("mine")
    assert after.launch.settings.threads == 5
    assert after.sampling == {"temperature": 0.6, "top_k": 40}
    assert after.launch.extra_args == ("--metrics", "--reasoning", "on")


def test_a_setting_that_has_no_option_is_kept(path, cli):
    path.write_text(path.read_text().replace("\n[settings]", "\n[settings]\nunified_cache = true"))
    assert cli("plan", "mine", "--parallel", "2", *AGAIN).returncode == 0
    assert open_preset("mine").launch.settings.unified_cache


def test_saving_the_model_again_keeps_its_sampling_but_another_model_does_not(path, cli):
    assert cli("plan", "example:llama-3-8b:Q8_0", *RIG, *AGAIN).returncode == 0
    assert open_preset("mine").sampling == {"temperature": 0.6, "top_k": 20}
    assert cli("plan", "example:gpt-oss-20b", *RIG, *AGAIN).returncode == 0
    assert open_preset("mine").sampling == {}


@pytest.mark.parametrize(
    "old",
    [
        "[t]\na = 1 # one\nb = [\n  1, # two\n]\ngone = '#' # three\n",
        "[T] # one\n# two\nA = 1\n\n[gone]\nx = 1 # three",
        "t.a = 1 # one\nt.b = [] # two\n# three\n",
        "t = {a = 1} # one\n# two\n# three\n",
    ],
)
def test_no_comment_is_lost_in_any_layout(old):
    new = "top = 0\n\n[t]\na = 2\nb = [3]\n\n[t.inner]\nc = 4\n"
    text = edited(old, new)
    assert tomllib.loads(text.lower()) == tomllib.loads(new)
    assert [text.count(comment) for comment in ("# one", "# two", "# three")] == [1, 1, 1]
