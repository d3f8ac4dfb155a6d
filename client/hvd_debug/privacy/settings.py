"""Decides which values of variables and arguments may leave the host. All others are withheld."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from hvd_debug_daemon.inrank.launchers import LAUNCHERS, OURS, PROGRAMS

from .literals import COMMON_WORDS
from .secret_names import OPTION, SETTERS, is_secret
from .secret_shapes import is_password_like

# Given a name and its value, returns what stands for the value.
Withhold = Callable[[str, str], str]

# Launchers also put a job's arguments and other variables into variables of their own.
_OUR_VARIABLES = re.compile(
    r"(?!\w*(?:ARG[SV]|_LINE|(?i:_env)(?:_|$)))(?:"
    r"(?:HOROVOD|[NR]CCL|GLOO|UC[XC]|FI|I_MPI|MPI|MPICH|MPIR|MV2|OMPI|G?OMP|KMP|MKL|CUDA|CUBLAS"
    r"|NVIDIA|TF(?!_VAR)|(?:PY)?TORCH|XLA|JAX|PBS|LSB|LD|LC|HVD_DEBUG)_\w+|PYTHON[A-Z]+"
    r"|MASTER_ADDR|HOSTNAME|USER|LOGNAME|LANG|TERM|TZ|\w+_VERSION|"
    + "|".join(launcher.per_rank for launcher in LAUNCHERS if launcher.per_rank)
    + ")"
)
# Anyone can make up a variable in a family, so a member's name must end in what libraries set.
_SUBJECT = re.compile(
    r"(?i)(?:.*_)?(?:\w*(?:name|list|host|node|path|dir|file)s?|addr(?:ess)?|uri|(?:job|ap|uu)?id"
    r"|namespace|user|partition|version|lang|term|tz|python[a-z]+|debug|subsys|level|mode|type"
    r"|algo|proto|net|hca|if(?:ace)?|(?:in|ex)clude|devices?|gpus|tls|transport|provider|fabrics"
    r"|btl|pml|mtl|osc|coll|family|backend|controller|operations|affinity|bind|places|policy"
    r"|schedule|domain|layer|conf(?:ig)?|flags|loading|platforms?|preload)\d*"
)
# Four to six digits could be a one-time code, unless they are round or their name says otherwise.
_QUANTITY = re.compile(
    r"(?i)(?<![a-z])(?:port|seed|size|step|epoch|iter(?:ation)?|rank|len(?:gth)?|count|num|max|min"
    r"|time(?:out)?|second|interval|limit|batch|dim|sample|id|pid|uid|np?|nnode|ntask)s?(?![a-z])"
)
COMMIT = re.compile(r"(?i)(?:.*[_-])?(?:commit|revision|sha)(?:_id|_hash)?")
HOST_OPTIONS = re.compile(r"-[Hw]|--?(?:hosts?|nodelist|exclude|master.addr|rdzv.endpoint)")
_OUR_OPTIONS = re.compile(
    r"--?(?:(?:bind|map|rank)-(?:to|by)|(?:cpu|gpu).bind|distribution|gres|partition|launcher|iface"
    r"|mpi|network-interfaces?|(?:\w+.)?backend|nproc.per.node|nnodes|log.level)"
)
_HOSTS = re.compile(r"(?:[\w.,\[\]-]|:\d)+")
_NUMBER = r"[-+]?(?:\d{1,6}(?:\.\d+)*|\d{4,12}000|\.\d+)(?:e[-+]?\d+)?(?:[KMGTkmg]i?[Bb]?|m?s|h|%)?"
_PATH = r"(?:~|\.{0,2})/[\w.+=,~/@\[\]-]*"
_HARMLESS = re.compile(
    rf"|(?i:true|false|yes|no|on|off|none|null|auto|all)|\W{{1,3}}|\w|{_NUMBER}(?:[,:x-]{_NUMBER})*"
    rf"|:*{_PATH}(?::+(?:{_PATH}|\.))*:*|(?:tcp|env|file|s3|gs|hdfs)://[\w./:-]*|[\w.-]+/[\w.-]*/[\w./-]*"
    r"|[\w./-]+\.(?:py|sh|json|ya?ml|toml|txt|cfg|ini|csv|log|out|exe|pth?|ckpt|h5|bin|so[.\d]*)"
    r"|(?:[bt]?float|base|u?int|[bf][fp]|cuda:|utf-?)\d{1,3}|\$[A-Z_]+|\$\{\w+\}|--\w"
)
_ANY_MARK = re.compile(r"\[redacted[\w-]*\]")
_PROGRAM = re.compile(r"[\w./:+~\[\]-]+")
_PROGRAMS = PROGRAMS | OURS
_SHELLS = re.compile(r"(?:ba|da|z)?sh")
_RUNNERS = re.compile(rf"python[\d.]*|env|exec|{_SHELLS.pattern}")
_ASSIGNMENT = re.compile(r"([+-]{0,2}[A-Za-z_][\w.-]*=)(?!=*$)(.*)", re.DOTALL)
SHELL_WORD = r"""(?:[^\s'"]+|'[^']{0,4096}'|"[^"]{0,4096}"|['"]){1,64}"""
_LONGEST_JUDGED = 1 << 14


def is_harmless(value: str) -> bool:
    """A switch, a number that is too short or too round for a PIN, a path, or a word of ours."""
    if len(value) > _LONGEST_JUDGED:
        return False
    if value.isdecimal() and 3 < len(value) < 20:
        return int(value) % 256 == 0 or value.endswith("00" if len(value) < 7 else "000")
    return value.lower() in COMMON_WORDS or bool(_HARMLESS.fullmatch(_ANY_MARK.sub("0", value)))


def clean_variable(name: str, value: str, withhold: Withhold) -> str:
    if value.isdecimal() and 3 < len(value) < 7 and _is_a_quantity(name):
        return value
    is_ours = _OUR_OPTIONS.fullmatch(name) or COMMIT.fullmatch(name) or _is_host_list(name, value)
    if _OUR_VARIABLES.fullmatch(name):
        is_ours = _SUBJECT.fullmatch(name) or re.fullmatch(r"[\d\Wx]*", value) or is_ours
    may_leave = (is_ours and not is_password_like(value)) or is_harmless(value)
    return value if may_leave and not is_secret(name, value) else withhold(name, value)


@lru_cache(maxsize=256)  # in a large job each rank has numbers of its own under the same names
def _is_a_quantity(name: str) -> bool:
    return bool(_QUANTITY.search(name)) and not is_secret(name, "1234")


def clean_command(words: Sequence[str], withhold: Withhold) -> Iterator[str]:
    """Keeps the programs, the names of options and variables, and the values that may leave."""
    earlier = previous = runner = ""
    is_program = True
    for word in words:
        program = word.rpartition("/")[2]
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment:
            yield assignment[1] + clean_variable(assignment[1][:-1], assignment[2], withhold)
        elif (is_program and _PROGRAM.fullmatch(word)) or _is_a_name(runner, previous, word):
            yield word
        elif _SHELLS.fullmatch(runner) and re.fullmatch("-[a-z]*c", previous):
            yield clean_command_line(word, withhold)
        elif re.match("-[A-Za-z].", word) and not is_secret(previous, word):  # as in -pSECRET
            yield word[:2] + clean_variable(word[:2], word[2:], withhold)
        else:
            name = f"OMPI_MCA_{previous}" if earlier in ("-mca", "--mca") else previous
            is_named = previous.startswith("-") or earlier in SETTERS
            yield clean_variable(name if is_named else "", word, withhold)
        runner = program if _RUNNERS.fullmatch(program) else runner
        is_program = word in ("&&", "||", "|", ";") or (is_program and bool(assignment))
        earlier, previous = previous, word


def clean_command_line(line: str, withhold: Withhold) -> str:
    """The same for a command as a shell reads or traces it."""
    written = re.findall(SHELL_WORD, line)
    words = [re.sub(r"""^([\w.-]+=)?(['"])(.*)\2$""", r"\1\3", w, flags=re.DOTALL) for w in written]
    pieces = zip(written, words, clean_command(words, withhold))
    cleaned = (
        old if new == word else old.replace(word, new) if word in old else new
        for old, word, new in pieces
    )
    return re.sub(SHELL_WORD, lambda _: next(cleaned), line)


def _is_a_name(runner: str, previous: str, word: str) -> bool:
    """Whether the word names a program, an option, a module, a variable or a setting."""
    if word in _PROGRAMS or word in SETTERS or _RUNNERS.fullmatch(word) or OPTION.fullmatch(word):
        return True
    if previous.endswith("-mca") or (previous == "-m" and runner.startswith("python")):
        return bool(re.fullmatch(r"[\w.]+", word))
    takes_a_name = previous in SETTERS or previous in ("-x", "export", "unset")
    return takes_a_name and bool(re.fullmatch(r"[A-Z_]+|[A-Za-z]+[._][A-Za-z._]+", word))


def _is_host_list(option: str, value: str) -> bool:
    """Other programs take a password after -H or -w, and a plain word there could be one."""
    is_list = (
        HOST_OPTIONS.fullmatch(option) and len(value) < _LONGEST_JUDGED and _HOSTS.fullmatch(value)
    )
    return bool(is_list and (len(option) > 2 or re.search(r"[\[,:.]|\d\d$", value)))
