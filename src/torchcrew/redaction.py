"""Hides secrets in commands, settings and messages before they are stored or sent on.

A secret is told by its setting's name, by its program's option, by a well-known shape, or by being
the value of a secret variable. Every pattern here either consumes what it scans or is bounded, so
the time is linear.
"""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence

HIDDEN = "[hidden]"

# Words that mean a secret wherever they stand.
_CERTAIN = re.compile(
    r"secret(?!ar|ion)|passw(or)?d|pass_?(phrase|code)|credential|authorization|cookie|webhook"
    r"|pwd|conn(ection)?_?str|(^|_)(creds|dsn|jwt|bearer)(_|$)"
)
# Words that training uses too. With one of the owners they mean a secret.
_DOUBTFUL = "tokens?|keys?|pass|pw|pat|o?auth|sig|signature"
_OWNERS = (
    "api|access|private|priv|o?auth|refresh|session|client|app|account|service|license|signing"
    "|encryption|master|admin|root|user|login|ssh|sas|bot|deploy|db|database|sql|mysql|pg|postgres"
    "|redis|mongo|smtp|ftp|proxy|hf|huggingface|hub|wandb|comet|neptune|mlflow|clearml|kaggle"
    "|openai|anthropic|gemini|git|github|gh|gitlab|slack|discord|telegram|aws|amz|s3|azure|gcp"
    "|google|databricks|ngc|torchcrew"
)
_WORD = re.compile(rf"(?P<glued>{_OWNERS}|[a-z]*?(?=token))?(?P<word>{_DOUBTFUL})")
_OWNER = re.compile(_OWNERS)
# Before such a word, or last in a name, these show that the setting is about something else.
_QUALIFIERS = frozenset(
    """pad eos bos unk mask sep cls eot eod special start end stop blank prefix suffix placeholder
    image audio video class per max min num n new total top label labels text input output target
    source prompt answer question column feature data metric monitor loss sort group state obs
    cache primary public missing unexpected ignore first second last single multi forward backward
    low high band no train val valid eval instance initializer newline role model ckpt checkpoint
    dataset task config batch layer object rng prng""".split()
)
_ATTRIBUTES = frozenset(
    """file path dir folder sock env var name type kind mode method size len length dim count limit
    budget ids index idx rate ratio prob dropout weight timeout error column field""".split()
)
_NO_VALUE = re.compile(r"|true|false|none|null|\[hidden\]", re.IGNORECASE)
_QUANTITY = r"[-+]?[\d_]{1,13}(\.\d{0,20})?([eE][-+]?\d{1,3}|[kKMBT])?|<[^<>]{1,30}>|\[[A-Z]{1,9}\]"
# What a doubtful name may hold and be shown: a token, a key, and a word in the middle of a name.
_PLAIN_TOKEN = re.compile(_QUANTITY)
_PLAIN_KEY = re.compile(rf"{_QUANTITY}|[a-z]{{1,12}}([_./][a-z]{{1,12}}){{0,3}}")
_PLAIN_OTHER = re.compile(rf"(?:{_PLAIN_KEY.pattern})(_v\d)?|.{{1,11}}|\d{{1,6}}(,\d{{1,6}})+")
# All but a word with a long stretch of letters and digits, as a generated key has.
_NOT_GENERATED = re.compile(
    r"""(?! (?=[\w+=-][\w+/=-]*\Z) .*? (?<![^\W_]) (?=[^\W_]{12})
            (?: (?:[a-z]*\d+(?!\d)){3} | (?=[a-z]*\d) (?=\d*[a-z]) [^\W_]{24} ) ) .*""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_NO_PASSWORD = re.compile(r"(?![a-zA-Z][\w.@-]*:[^\s:]+\Z).*", re.DOTALL)  # All but `me:password`.
# Names that may hold anything, but under which people also give a key.
_SUSPECTS = {
    **dict.fromkeys("api login hf wandb comet neptune openai anthropic".split(), _NOT_GENERATED),
    **dict.fromkeys(("u", "user"), _NO_PASSWORD),
}
_MOST_LEVELS = 3  # Of settings inside the value of another.
_NOTHING = re.compile("")

_SHAPES = re.compile(
    r"""
    # The user and password in a URL, also with a slash in it. Some schemes have only a name there.
    (?<=://) (?<!ssh://|oci://) (?<!abfss://|wasbs://) [^/\s"']+ (?=@)
    | (?<=://) [^/\s"':@\[]{0,64} : (?!\d{2,5}/) [^\s"'@]{1,200} (?=@)
    | (?<=\b[Bb]earer\ ) [^\s"']+ | (?<=\bCookie:\ ) [^\n"'\\]+ | (?<=login\ ) [0-9a-f]{40}
    | (?<=hooks\.slack\.com/services/) [\w/]+ | (?<=/api/webhooks/) [\w/-]+
    | -----BEGIN\ [A-Z ]{0,20}PRIVATE\ KEY----- .*? (?:-----END\ [A-Z ]{1,40}-----|\Z)
    | (?<![A-Za-z0-9]) (?:
        (?:hf_|api_org_|gsk_|r8_|npm_|xai-|dapi|[sr]k_live_) [A-Za-z0-9]{20,}
        | (?:sk-(?!learn)|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|nvapi-|pypi-Ag|AIza
             |ya29\.) [\w-]{20,}
        | A[KS]IA [A-Z0-9]{16}
      )
    | (?<![\w-]) eyJ[\w-]{8,} \. [\w-]{8,} \. [\w-]*
    """,
    re.VERBOSE | re.DOTALL,
)
# As in `a=`, `"a": `, `a: ` and `--a `, also inside a string of JSON.
_NAME = re.compile(
    r"""(?<![\w.-]) (?: (?P<name>[\w.-]+) (?:\\?["']\]?)? [ \t]* (?:=(?!=)|:(?![:/])) [ \t]*
                      | (?P<option>-[\w.-]+) (?:\\?["'],)? [ \t]* (?<![\w.-]) (?!\\?["']?--) )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""\\" (?P<escaped>.*?) (?:\\"|$)
    | (?P<quote>["']) (?P<quoted>.*?) (?:(?<!\\)(?P=quote)|$)
    | (?P<group> \[[^\]]*\]?(?![^\s,;&"'})\]]) | \{[^}]*\}? )
    | (?P<bare> (?:(?:Basic|Bearer|[Tt]oken)\ )? \S+? )
      (?= [\\"'})\]]{0,8} (?: [,;]?(?:\s|$) | [,;&] [\\"']{0,2} [\w.-]{1,64} [\\"']{0,2} [=:] ) )
    """,
    re.VERBOSE | re.MULTILINE,
)
_BARE_NAME = re.compile(r"[\w.-]*(key|token|secret|password|pwd|authorization)", re.IGNORECASE)
# By program: what stands directly before its password. A space there may part two words.
_PASSWORD_OPTIONS = {
    r"mysql\w*|mariadb[\w-]*|7z[arz]?|rar|unrar": r"-p",
    r"sshpass|mongo\w*|cqlsh|(?:docker|podman|buildah|skopeo|helm|oras|oc|az) login": r"-p ?",
    r"zip|unzip|sqlcmd|bcp|ipmitool|mosquitto_[ps]ub": r"-P ?",
    r"(?:redis|valkey)-cli": r"-a ?",
    r"ldap[a-z]+": r"-w ?",
    r"curl": r"-[A-Za-z]{0,8}[uU] ?[^\s:]{0,64}:",
    r"lftp": r"-u ?[^\s,]{1,64},",
    r"smbclient|smbget|rpcclient": r"(?:-U ?|--user[ =])[^\s%]{1,64}%",
    r"sqlplus|expdp|impdp": r"\w{1,64}/",
    r"openssl": r"-[kK] ",
}
_PASSWORD = re.compile(
    r"(?:{})(?P<password>{})".format(
        "|".join(
            # Only the first such option: that of `sshpass -p X ssh -p 22` is sshpass's.
            rf"(?<![\w.-])(?:{program})(?=\s)[^\n;|&]{{0,300}}?\s{option}"
            for program, option in _PASSWORD_OPTIONS.items()
        ),
        r"""\[hidden\]|'[^'\n]*'|"[^"\n]*"|[^\s'"-][^\s'"]*""",
    )
)
_ITEM = re.compile(r"""[^\s,"'\\]+""")


@functools.lru_cache(maxsize=1024)
def _shown_values(name: str) -> re.Pattern[str] | None:
    """The values that may be shown under `name`. None stands for all."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", "_", name[-200:])
    words = re.findall(r"s3|[a-z]+", spaced.lower())
    if not words or words[-1] in _ATTRIBUTES:
        return None
    if _CERTAIN.search("_".join(words)):
        return _NOTHING
    for at in reversed(range(len(words))):
        if found := _WORD.fullmatch(words[at]):
            before = found["glued"] or (words[at - 1] if at else "")
            if before in _QUALIFIERS or words[at:] == ["token", "id"]:
                return _NOT_GENERATED
            if any(_OWNER.fullmatch(word) for word in (before, *words[:at], *words[at + 1 :])):
                return _NOTHING
            if at < len(words) - 1:
                return _PLAIN_OTHER
            if words in (["pass"], ["pw"]):
                return _NOTHING
            return _PLAIN_KEY if found["word"].startswith("key") else _PLAIN_TOKEN
    return _SUSPECTS.get(words[-1])


def is_secret(name: str, value: object) -> bool:
    """Whether a setting of this name and value is to be hidden."""
    shown = _shown_values(name)
    if shown is None:
        return False
    if isinstance(value, dict) and shown in _SUSPECTS.values():  # Its own names decide.
        return False
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(is_secret(name, item) for item in items)
    return not (_NO_VALUE.fullmatch(str(value)) or shown.fullmatch(str(value)))


def secret_values(env: Mapping[str, str] = os.environ) -> list[str]:
    """The values of secret variables, longest first. Short ones would match ordinary text."""
    values = {
        value.strip()
        for name, value in env.items()
        if len(value.strip()) >= 8 and name not in ("PWD", "OLDPWD") and is_secret(name, value)
        if not (os.path.isabs(value) and os.path.exists(value))  # Only where a secret is kept.
    }
    return sorted(values, key=len, reverse=True)


def redact(text: str, known: Sequence[str] | None = None) -> str:
    """`text` without its secrets. `known` defaults to this process's `secret_values()`."""
    for secret in secret_values() if known is None else known:
        text = text.replace(secret, HIDDEN)
    text = _redact_settings(_SHAPES.sub(HIDDEN, text), _MOST_LEVELS)
    text = _PASSWORD.sub(lambda found: found[0].removesuffix(found["password"]) + HIDDEN, text)
    # A name that is not UTF-8 could not be written to a file.
    return text.encode(errors="backslashreplace").decode()


def _redact_settings(text: str, levels: int) -> str:
    kept, done = [], 0
    for found in _NAME.finditer(text):
        name = found["name"] or found["option"]
        if found.start() < done or _shown_values(name) is None:
            continue
        if found[0].lower().startswith(("key:", "keys:")):  # As in an error's text.
            continue
        if (value := _VALUE.match(text, found.end())) and (part := value.lastgroup):
            items = _ITEM.findall(value[part][1:-1]) if part == "group" else value[part]
            hide = not levels or (is_secret(name, value[part]) and is_secret(name, items))
            start, end = value.span(part)
            kept += [
                text[done:start],
                HIDDEN if hide else _redact_settings(value[part], levels - 1),
            ]
            done = end
    return "".join([*kept, text[done:]])


def redact_command(words: Sequence[str], known: Sequence[str] | None = None) -> list[str]:
    """The words of a command line, without their secrets."""
    known = secret_values() if known is None else known
    cleaned, option = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if option and not word.startswith("--") and is_secret(option, word):
            cleaned.append(HIDDEN)
            option = option if option.endswith("s") else ""  # As in `--tokens A B`.
            continue
        whole = equals and re.fullmatch(r"[+\w.-]+", name) and is_secret(name, value)
        cleaned.append(redact(f"{name}={HIDDEN}" if whole else word, known))
        # Without a dash, as in `--opts HUB.TOKEN X`, only a name that leaves no doubt.
        is_name = _BARE_NAME.fullmatch(word) and _shown_values(word) is _NOTHING
        option = word if is_name or re.fullmatch(r"-[\w.-]+", word) else ""
    return _without_passwords(cleaned)


def _without_passwords(words: Sequence[str]) -> list[str]:
    """For a program and its options as words of their own."""
    # In this line each word keeps its length, and has nothing that would end it.
    line = " ".join(re.sub(r"""[\s;|&'"]""", "_", word) for word in words)
    starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
    cleaned = list(words)
    for found in _PASSWORD.finditer(line):
        index = bisect.bisect_right(starts, at := found.start("password")) - 1
        cleaned[index] = words[index][: at - starts[index]] + HIDDEN
    return cleaned


def redact_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Environment variables, without their secrets."""
    known = [*secret_values(env), *secret_values()]
    return {
        name: HIDDEN if is_secret(name, value) else redact(value, known)
        for name, value in env.items()
    }
