"""~/.ssh/config, read by us and by OpenSSH's own client."""

import os
import subprocess
import sys

import pytest

from airflow_provider.backends.shell.ssh_route import find_route
from airflow_provider.backends.shell.ssh_settings import SshSettings
from harness.machine import require, run


@pytest.fixture
def route(ssh_dir):
    def route(config):
        (ssh_dir / "config").write_text(config)
        return find_route(SshSettings("cluster"))

    return route


@pytest.mark.parametrize(
    "config",
    [
        "Host cluster\nProxyCommand tunnel\nHost * !gate\nProxyJump gate",
        "Host cluster\nProxyJump gate\nHost * !gate\nProxyCommand tunnel",
        "Host cluster\nProxyCommand none\nHost * !gate\nProxyJump gate",
        "Host cluster\nProxyJump none\nHost *\nProxyCommand tunnel",
        "Host other\nInclude {included}",
        "Host cluster\nInclude {included}\nUser ada",
        "Match exec false\nInclude {included}\nMatch !exec false host cluster\nUser ada",
        "CertificateFile /a\nHost other\nCertificateFile /b\nHost cluster\nCertificateFile=/c",
        "UserKnownHostsFile /%n-%p-%r-%i-%k-%L-%%d ${{HOME}}/known\nHostName login\nPort 23",
        "IdentitiesOnly true",
    ],
)
def test_openssh_reads_the_same(route, ssh_dir, config):
    require("A comparison with OpenSSH", "ssh")
    (ssh_dir / "included").write_text("Host *\nPort 2222\n")

    *jumps, hop = route(config.format(included=ssh_dir / "included"))

    lines = run("ssh", "-G", "-F", ssh_dir / "config", "cluster", env=os.environ).stdout.splitlines()

    def theirs(keyword):
        return [word for line in lines if line.startswith(f"{keyword} ") for word in line.split()[1:]]

    assert [hop.host, str(hop.port), hop.user] == [*theirs("hostname"), *theirs("port"), *theirs("user")]
    assert [jump.host for jump in jumps] == theirs("proxyjump")
    assert (hop.proxy_command or "").split() == theirs("proxycommand")
    assert list(map(str, hop.certificate_files)) == theirs("certificatefile")
    assert hop.identities_only == (theirs("identitiesonly") == ["yes"])
    if "UserKnownHostsFile" in config:
        assert list(map(str, hop.known_hosts_files[:-1])) == theirs("userknownhostsfile")


def test_a_tagged_block_is_only_for_hosts_with_the_tag(route):
    assert route("Match tagged lab\nPort 23")[0].port == 22
    assert route("Host cluster\nTag lab\nMatch tagged lab\nPort 23")[0].port == 23


def test_a_key_in_the_home_of_nobody_is_merely_absent(route):
    [hop] = route("IdentityFile ~no-such-user/key\nUserKnownHostsFile ~no-such-user/known")

    assert not any(map(os.path.exists, [*hop.identity_files, hop.known_hosts_files[0]]))


def test_match_exec_leaves_standard_input_to_a_dev_spaces_proxy(ssh_dir):
    (ssh_dir / "config").write_text('Match exec "head -c 1"\nPort 23')
    program = (
        "from airflow_provider.backends.shell.ssh_route import *\n"
        "print(find_route(SshSettings('cluster'))[0].port, input())"
    )

    assert subprocess.check_output([sys.executable, "-c", program], input=b"SSH-2.0\n") == b"23 SSH-2.0\n"
