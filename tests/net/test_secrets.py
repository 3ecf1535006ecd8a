"""No credential, written out or filled in from a variable, is stored or shown."""

from urllib.parse import unquote, urlsplit

import pytest

from torchkiln.net.urls import expand, redact, refuse_secret_query, stored_form
from torchkiln.system.errors import InputError


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("https://me:secret@h.example/a", "https://h.example/a"),
        ("https://me:se/cr#et@h.example/a", "https://h.example/a"),
        ("https://secret@h.example/a", "https://h.example/a"),
        ("https://h.example/t/secret/a", "https://h.example/a"),
        ("https://${NAME}:secret@h.example/a", "https://h.example/a"),
        ("https://me:secret${TOKEN}@h.example/a", "https://h.example/a"),
        ("https://secret:${TOKEN}@h.example/a", "https://${TORCHKILN_USER}:${TOKEN}@h.example/a"),
        ("https://__token__:${TOKEN}@h.example/a", "https://__token__:${TOKEN}@h.example/a"),
        ("git+https://h.example:8443/a.git@main", "git+https://h.example:8443/a.git@main"),
    ],
)
def test_a_lock_keeps_only_placeholders_and_a_build_gets_the_rest_from_the_spec(project, monkeypatch, written, stored):
    monkeypatch.setenv("NAME", "name")
    monkeypatch.setenv("TOKEN", "token")
    assert stored_form(written) == stored == stored_form(stored)
    assert "cr" not in redact(f"cannot fetch {written}: no")
    project.http.remember(written)
    assert project.http.requested_form(f"{stored}/file") == f"{expand(written)}/file"


@pytest.mark.parametrize("value", ["hush", "hu/sh", "hu@sh#1"])
def test_a_message_shows_the_placeholder(monkeypatch, value):
    monkeypatch.setenv("TOKEN", value)
    login = expand("https://me:${TOKEN}@h.example/a")
    assert (urlsplit(login).hostname, unquote(urlsplit(login).password)) == ("h.example", value)
    assert redact(f"{login} failed") == "https://***@h.example/a failed"
    assert redact(expand("https://h.example/${TOKEN}/wheels/")) == "https://h.example/${TOKEN}/wheels/"


@pytest.mark.parametrize("query", ["token=S", "X-Amz-Credential=S", "raw=1&jwt=S", "S", "code=S${TOKEN}", "a=${T};b=S"])
def test_a_query_that_may_hold_a_secret_is_refused(query):
    with pytest.raises(InputError, match=r"a\.whl\?\*\*\* has what may be a secret .*\(spec:1\)"):
        refuse_secret_query(f"https://h.example/a.whl?{query}", "spec:1")


def test_a_query_that_only_chooses_a_file_is_taken():
    assert refuse_secret_query("https://h.example/a.whl?download=true&jwt=${JWT}#sha256=00", "spec:1") is None
