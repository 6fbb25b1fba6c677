"""However odd a config is, it is refused at once and in a few lines."""

import time

import pytest

from support.commands import ask
from txnflow.config import load_config

DATA = "data: {path: t.csv, entity: card, time: at}\n"


def doubling(first, later):
    return "\n".join([f"k0: &k0 {first}", *(f"k{n + 1}: &k{n + 1} {later.replace('N', str(n))}" for n in range(15))])


ODD = {
    "aliases of lists": (doubling("[x]", "[*kN, *kN, *kN, *kN]"), "limit of 20,000 values"),
    "merged aliases": (doubling("{a: x}", "{<<: [*kN, *kN, *kN, *kN]}"), "the limit of"),
    "aliases of a long text": (f"a: &a {'x' * 20_000}\nname: [{'*a, ' * 100}]", "limit of 1,000,000 characters"),
    "an alias inside itself": ("name: &a [*a]", "limit of 20 levels"),
    "deep lists": (f"name: {'[' * 3000}{']' * 3000}", "limit of 20 levels"),
    "deep sections": ("".join(f"{' ' * level}a:\n" for level in range(500)), "limit of 20 levels"),
    "a table": ("1,2,3\n" * 200_000, "limit of 1,000,000 bytes"),
    "a wrong number tag": ("seed: !!int abc", "line 2: the value is no !!int"),
    "a wrong time tag": ("name: !!timestamp abc", "line 2: the value is no !!timestamp"),
    "a Python tag": ("name: !!python/name:os.getcwd", "line 2"),
    "a list as a key": ("? [a]\n: b", "line 2"),
    "a null character": ('name: "a\\0"', "line 2"),
    "many unknown keys": ("".join(f"k{n}: 1\n" for n in range(500)), "and 490 more"),
    "a long value": (f"seed: {'x' * 20_000}", 'seed is "xxx'),
    "a time before the calendar": ("split: {test_start: '0001-01-01T00:00+05:00'}", "write a time as"),
    "a huge size": (f"runtime: {{memory_limit: {'9' * 400}GB}}", "such as 2GB"),
    "a huge repeat": ("finetune: {freeze: 'a{99999999999999999999}'}", "not a regular expression"),
}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def refusal(text, *arguments):
        (tmp_path / "c.yaml").write_text(text)
        code, answer = ask(capfd, "check", "c.yaml", *arguments)
        assert code == 2 and len(answer["error"]["message"]) < 2500
        return answer["error"]["message"]

    refusal("")  # so that no test times an import
    return refusal


@pytest.mark.parametrize("case", ODD)
def test_an_odd_config_is_refused_quickly_with_its_cause(refusal, case):
    text, cause = ODD[case]
    started = time.process_time()
    assert cause in refusal(DATA + text)
    assert time.process_time() - started < 2


@pytest.mark.parametrize("override", [f"name={'[' * 3000}", f"{'a.' * 3000}a=1", "name=[&a [*a]]"], ids=len)
def test_an_override_has_the_same_limits(refusal, override):
    assert "limit of 20 levels" in refusal(DATA, "--set", override)


def test_a_tilde_that_names_no_user_is_part_of_a_files_name(refusal):
    assert "~t.csv does not exist" in refusal(DATA.replace("t.csv", "~t.csv"))


def test_aliases_and_merges_within_the_limits_work(tmp_path):
    (tmp_path / "c.yaml").write_text(DATA + "pretrain: &both {steps: 7, lr: 0.5}\nfinetune: {<<: *both, lr: 0.25}")
    config = load_config(tmp_path / "c.yaml")
    assert (config.finetune.steps, config.finetune.lr, config.pretrain.lr) == (7, 0.25, 0.5)
