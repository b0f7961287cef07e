import dataclasses
from pathlib import Path

import pytest

from airflow_provider.job.errors import InvalidJob
from airflow_provider.packaging.git_login import GitLogin
from airflow_provider.packaging.sources import GitCode, LocalCode, check_code


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("/srv/repo", "must be a GitCode or a LocalCode, not str"),
        ({}, "empty dict"),
        ({"a": {"b": LocalCode("x")}}, r"code\['a'\] must be a GitCode"),
        ({"../up": LocalCode("x")}, "without '..'"),
        ({"/abs": LocalCode("x")}, "relative path"),
        ({"": LocalCode("x"), ".": LocalCode("y")}, "twice"),
        (GitCode(""), "code.path_or_url is empty"),
        (GitCode("--option=host:path"), "not a URL"),
        *[(GitCode("r", ref), "code.ref must name one") for ref in ("", "--all", "a:b", "a..b", "^a", "v*")],
        (GitCode("r", subpath="a/../.."), "code.subpath"),
        (GitCode("r", submodules="maybe"), "code.submodules"),
        (GitCode("https://git.example/r", include="*.so"), "a URL has none"),
        (LocalCode("https://git.example/r"), "Use GitCode"),
        (LocalCode("x", include="./src"), "can match nothing"),
        (LocalCode("x", exclude="a\\"), "code.exclude holds"),
        (LocalCode("x", max_size="big"), "code.max_size"),
        (LocalCode("x", max_size=0), "above zero"),
    ],
)
def test_bad_code_names_the_field(code, message):
    with pytest.raises(InvalidJob, match=message):
        check_code(code)


def test_rendered_text_becomes_plain_values_once_and_for_all():
    checked = check_code(
        {"./a/": GitCode(Path("r"), "v1\n", subpath="./s/", submodules="False", include="*.so")}
    )
    assert checked == {"a": GitCode("r", "v1", subpath="s", submodules=False, include=("*.so",))}
    assert check_code(checked) == checked


@pytest.mark.parametrize("source", [GitCode("r"), LocalCode("p")])
def test_every_field_can_hold_a_template(source):
    templated = dataclasses.replace(source, **dict.fromkeys(source.template_fields, "{{ x }}"))
    assert set(dataclasses.astuple(templated)) == {"{{ x }}"}


@pytest.mark.parametrize("credentials", ["me:s3cret", "s3cret", "me:a@s3cret", "me:a/s3cret"])
def test_repr_hides_credentials(credentials):
    source = GitCode(f"https://{credentials}@git.example/r.git", "main")
    assert repr(source) == "GitCode('https://***@git.example/r.git', ref='main')"


def test_login_reads_the_git_providers_fields_and_shows_no_secret():
    extras = {"private_key": "s3cret", "private_key_passphrase": "s3cret", "ssh_port": 2222, "key_file": ""}
    login = GitLogin.from_fields("", "s3cret\n", extras)
    assert (login.user, login.password, login.key_file, login.ssh_port) == (None, "s3cret", None, "2222")
    assert "s3cret" not in repr(login)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"key_file": "a", "private_key": "b"}, "Keep one"),
        ({"strict_host_key_checking": "sure"}, "strict_host_key_checking"),
        ({"ssh_port": "ssh"}, "ssh_port"),
        ({"github_app_id": 1}, "GitHub App"),
    ],
)
def test_bad_login_names_the_field(extras, message):
    with pytest.raises(InvalidJob, match=message):
        GitLogin.from_fields(None, None, extras)
