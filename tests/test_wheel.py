"""The wheel's name. `.ci/installs` builds and installs one."""

import platform

import pytest

pytest.importorskip("hatchling")
from hatch_build import platform_tag


@pytest.mark.parametrize(
    ("version", "machine", "tag"),
    [("14.6.1", "arm64", "macosx_14_0_arm64"), ("10.15.7", "x86_64", "macosx_10_15_x86_64")],
)
def test_a_macos_tag_is_one_that_pip_accepts(monkeypatch, version, machine, tag):
    """From macOS 11, pip knows only the major versions."""
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), machine))
    assert platform_tag() == tag


@pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux")
def test_a_linux_wheel_promises_nothing_of_other_machines():
    assert platform_tag() == f"linux_{platform.machine()}"
