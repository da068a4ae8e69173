import shlex

import pytest

from torchcrew.metrics.provenance import clean_config
from torchcrew.redaction import is_secret, redact, redact_command, redact_variables, secret_values

SECRET_NAMES = """
token api_key hf_token db_pwd db_pw pwd pw hf_tokens hftoken token_hf wandbkey HF_TOKEN_2 HFToken
accessToken AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID PGPASSWORD dbpass github_pat acme_key acmetoken
token_prod client_secret credentials x-api-key auth SENTRY_DSN TORCHCREW_KEY key apikey2 smtp.pass
""".split()
SHOWN = {
    "label_key": "Label 1",
    "sep_token": "###",
    "num_experts_per_token": 2,
    "first_pass": 3,
    "tokenizer": "gpt2",
    "tokens": "10B",
    "train_tokens": 3e9,
    "hf_max_tokens": 512,
    "decoder_start_token_id": 0,
    "fim_token": "<|fim|>",
    "additional_special_tokens": ["a", "b"],
    "token_mixer": "multi_head_attention",
    "sentence_key": "premise",
    "keys": ["image", "label"],
    "key_size": 8,
    "hf_token_path": "/home/me/token",
    "use_auth_token": True,
    "password": None,
    "monkey": "King Kong",
    "bypass": "Layer 3",
    "author": "A",
    "model_key": "ViT-B/32",
    "dataset_key": "imagenet1k",
    "train_tokens_1": "data/train.bin",
    "instance_token": "sks",
    "token_level_loss": "cross_entropy_v2",
    "hf": "meta/Llama-3-8B",
    "user": "1000:1000",
}


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_is_hidden_however_its_setting_is_written(name):
    for form in (
        "{n}={v}",
        "train.py --{n} {v} --lr 3",
        "train.py --{n} '{v} and more' --lr 3",
        "a=1,{n}={v},b=2",
        "https://h/x?a=1&{n}={v}&b=2",
        '{{"lr":3,"{n}":"{v}"}}',
        r'"{{\"{n}\": \"{v}\"}}"',
        "{{'{n}': ['{v}', '{v}'], 'lr': 3}}",
        "['--{n}', '{v}']",
        "os.environ['{n}'] = '{v}'",
    ):
        text = form.format(n=name, v="made-up-Value-1")
        hidden = text.replace(" and more", "").replace("made-up-Value-1", "[hidden]")
        assert redact(text) == hidden.replace("['[hidden]', '[hidden]']", "[hidden]")
        assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(("name", "value"), SHOWN.items())
def test_a_setting_that_only_sounds_secret_is_shown(name, value):
    assert not is_secret(name, value)
    for text in (f"{name}={value!r},lr=1", repr({name: value, "lr": 1})):
        assert redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "postgres://{u:a/b}@h/db",
        "redis://{:p@ss}@h:6379",
        "https://{0123abc}@example.org/r.git",
        "db:\n  password: {a,b}\n  port: 5",
        "curl -H 'Authorization: {Basic dTpw}' h",
        "db_pass={1234}",
        "see {glpat-" + "a1" * 10 + "} and {AIza" + "b2" * 17 + "}",
        "{eyJhbGciOiJI.eyJzdWIiOiIx.c2ln}",
        "{-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----} end",
        "https://hooks.slack.com/services/{T0/B0/abc}",
        "https://example.org:8080/model@main hf://datasets/a/b@v1 ssh://[::1]:22/a@b",
        "KeyError: 'layers.0.weight'; unexpected key: layers.10.bias",
        "--use-auth-token --lr 3",
        "ssh://git@example.org/a ssh://{me:pw}@h abfss://container@example.org/x",
        "curl -u {me:pw} -H 'Cookie: {a=1; b=2}' h; python -u a.py",
        "wandb login {" + "a1" * 20 + "} && python a.py",
        "token_cfg='pwd={x}'",
    ],
)
def test_only_the_part_in_braces_is_hidden(text):
    pieces = text.replace("}", "{").split("{")
    assert redact("".join(pieces)) == "[hidden]".join(pieces[::2])


def test_a_command_keeps_all_but_its_secrets():
    line = """t.py --token X --password='X X' --cfg '{"token":"X"}' --hf-tokens X X --first-pass 3
    +db.pwd=X --env HF_TOKEN=X --label-key y --no-auth data"""
    expected = line.replace("'X X'", "X").replace("X", "[hidden]")
    assert redact_command(shlex.split(line)) == shlex.split(expected)


@pytest.mark.parametrize(
    "line",
    [
        "/usr/bin/mysql -u me -p{X} -P 3306 db",
        "mysql -u me -p db",
        "mysqldump -p{'X; X'} db",
        "sshpass -p {X} ssh -p 22 h",
        "docker login -u me -p {X} h; docker run -p 80:80 image",
        "redis-cli -h h -a {X}",
        "unzip -P {X} data.zip; mkdir -p out",
        "7z x -p{X} data.7z",
        "curl -su me:{X} h",
        "smbclient //h/s -U me%{X}",
        "openssl enc -d -k {X}",
        "train.py -p 3 --format zip --data mysql",
    ],
)
def test_a_password_is_hidden_after_its_programs_own_option(line):
    pieces = line.replace("}", "{").split("{")
    given, hidden = "".join(pieces), "[hidden]".join(pieces[::2])
    assert redact(given) == redact(hidden) == hidden
    assert redact_command(shlex.split(given)) == shlex.split(hidden)
    assert redact_command(["sh", "-c", given]) == ["sh", "-c", hidden]


def test_a_secret_variables_value_is_hidden_under_any_name(tmp_path):
    env = {"HF_TOKEN_2": "0123456789", "COPY": "is 0123456789", "PWD": "/gone/project"}
    assert redact_variables(env)["COPY"] == "is [hidden]"
    assert secret_values({**env, "APP_CREDENTIALS": str(tmp_path)}) == ["0123456789"]


@pytest.mark.parametrize("name", ["source_token", "primary-key", "wandb", "wandb_api", "hf-login"])
@pytest.mark.parametrize(
    "key", ["0f3a" * 10, "Zq8xT2mVb91k", "madeUp/Value1madeUpValueMadeUpValue=="]
)
def test_a_generated_key_is_hidden_under_a_name_that_may_hold_anything(name, key):
    assert redact_command([f"--{name}", key, "--commit", key])[1::2] == ["[hidden]", key]
    assert redact(f"a=1,{name}={key}") == f"a=1,{name}=[hidden]"


def test_a_name_and_its_value_may_be_a_pair():
    def config(secret):
        return {
            "opts": ["WANDB.KEY", secret, "SOLVER.LR", "0.1"],
            "headers": [["Authorization", secret]],
            "env": [{"name": "HF_TOKEN", "value": secret}, {"name": "A", "value": "b"}],
            "wandb": {"id": "0f3a" * 10, "key": secret},
            "modules": ["query", "key", "dense_4h"],
        }

    assert clean_config(config("X")) == config("[hidden]")


def test_a_variables_value_is_found_without_the_line_end_of_its_file():
    assert redact("is 0123456789.", secret_values({"HF_TOKEN": "0123456789\r"})) == "is [hidden]."
