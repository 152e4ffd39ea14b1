"""A pytest plugin that fails a run unless it provokes every diagnostic of the front end.

Each must also quote the user's line and suggest a fix. `make test` loads this when it runs all
the tests. A diagnostic is a call in src/frontend that is thrown or given a `Code`, with a string
among its arguments; an error stems from it if it has that code and the string's words.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import deuteron

SOURCES = Path(__file__).parents[2] / "src" / "frontend"
TOKEN = re.compile(
    r"""//.*|(?:"(?:\\.|[^"\\])*"\s*)+|'(?:\\.|[^'\\])'|[(){};]"""
    r"|(?P<site>Code::(?P<code>\w+),|throw \w+\((?!\s*(?:Code::|[\w.\s]*error\()))"
)


@dataclass(frozen=True)
class Site:
    place: str
    code: str  # Empty if the site leaves it to a helper.
    patterns: tuple[str, ...]

    def explains(self, code, message):
        headline = message.partition("\n")[0]
        return self.code in ("", code) and any(re.search(p, headline) for p in self.patterns)


def text_of(literals):
    text = "".join(re.findall(r'"((?:\\.|[^"\\])*)"', literals))
    return re.sub(r"\\(.)", r"\1", text)


def strings_of_call(tokens):
    """The strings from here to the end of the enclosing call."""
    depth = 0
    for token in tokens:
        depth += (token[0] in "({") - (token[0] in ")}")
        if depth < 0 or token[0] == ";":
            return
        if token[0][0] == '"':
            yield text_of(token[0])


def patterns_of(strings):
    """Several strings are either parts of one message or alternatives. Short ones tell little."""
    strings = [text for text in strings if re.search("[a-z]{2}", text)]
    wordy = [text for text in strings if 2 * len(text) > max(map(len, strings))]
    return tuple(".*".join(map(re.escape, text.split("{}"))) for text in wordy)


def sites_in(name, text):
    tokens = list(TOKEN.finditer(text))
    for i, token in enumerate(tokens):
        if token["site"] and (patterns := patterns_of(list(strings_of_call(tokens[i + 1 :])))):
            code = re.sub(r"\B([A-Z])", r"-\1", token["code"] or "").lower()
            line = text.count("\n", 0, token.start()) + 1
            yield Site(f"{name}:{line}", code, patterns)


def all_sites():
    return [s for path in sorted(SOURCES.iterdir()) for s in sites_in(path.name, path.read_text())]


def faults_of(site, errors):
    messages = [message for code, message in errors if site.explains(code, message)]
    if not messages:
        yield "no test provokes it"
    elif not any(re.search(r"\n[ \t]*\^~*(\n|$)", message) for message in messages):
        yield "it quotes no line"
    # The user's own assertions have the user's own advice.
    if site.code != "assertion" and any("\nhelp: " not in message for message in messages):
        yield "it suggests no fix"


class Coverage:
    """Errors travel in the tests' reports, which is how they get from xdist's workers to here."""

    def __init__(self):
        self.errors = set()

    @pytest.fixture(autouse=True)
    def _record_errors(self, request):
        initialize = deuteron.Error.__init__

        def record(error, *args, **keywords):
            initialize(error, *args, **keywords)
            request.node.user_properties.append(("diagnostic", (error.code, str(error))))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deuteron.Error, "__init__", record)
            yield

    def pytest_runtest_logreport(self, report):
        self.errors |= {tuple(it) for name, it in report.user_properties if name == "diagnostic"}

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):
            return
        self.sites = all_sites()
        self.faults = [(s, fault) for s in self.sites for fault in faults_of(s, self.errors)]
        if self.faults and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"{len(self.sites)} diagnostics, {len(self.faults)} faults")
        for site, fault in self.faults:
            words = site.patterns[0].replace("\\", "")
            terminalreporter.line(f"{site.place}: {fault}: {words}", red=True)


def pytest_configure(config):
    config.pluginmanager.register(Coverage())
