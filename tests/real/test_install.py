"""What a user does from outside the checkout: install the command, and depend on the library.

The git URL gives the last commit, not the working tree.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import openai
import pytest
from servers import MODEL, filed, free_port, required, running

ROOT = Path(__file__).parents[2]
# Nothing is optimised, which makes the builds short and lets them share what they can.
PROFILES = tomllib.loads((ROOT / "Cargo.toml").read_text())["profile"]
QUICK = ["--config=profile.dev.debug=false", "--config=profile.dev.incremental=false"] + [
    f'--config=profile.dev.package."{name}".{setting}'
    for name in PROFILES["dev"]["package"]
    for setting in ["opt-level=0", "debug-assertions=false", "debug=false"]
]


def build(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


def cargo(*arguments, folder):
    build("cargo", *QUICK, *arguments, cwd=folder)
    return Path(required("CARGO_TARGET_DIR"))


def run_bare(program, *arguments, folder):
    """Runs an installed program with no toolchain in reach, and returns how it ended."""
    env = {"PATH": "", "XDG_CACHE_HOME": required("XDG_CACHE_HOME")}
    done = subprocess.run(
        [program, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def from_git(folder):
    return ["--git", ROOT.as_uri(), "spanloom"]


def from_package(folder):
    target = cargo("package", "--locked", "--no-verify", "--allow-dirty", "-pspanloom", folder=ROOT)
    (crate,) = target.glob("package/spanloom-*.crate")
    assert crate.stat().st_size < 10_000_000, "crates.io would refuse it"
    with tarfile.open(crate) as archive:
        archive.extractall(folder, filter="data")
    return ["--path", folder / crate.stem]


@pytest.mark.parametrize("source", [from_git, from_package])
def test_an_installed_binary_runs_the_demo_with_no_toolchain(source, tmp_path):
    assert ROOT not in tmp_path.parents
    cargo("install", "--debug", "--locked", "--root", tmp_path, *source(tmp_path), folder=tmp_path)
    demo = run_bare(tmp_path / "bin/spanloom", "demo", folder=tmp_path)
    assert f"chat {MODEL}" in demo.stdout and demo.stderr == ""
    run_bare(tmp_path / "bin/spanloom", "plugin", "new", "mine", folder=tmp_path)
    assert (tmp_path / "mine/sdk/wit/hooks.wit").read_text() == (ROOT / "wit/hooks.wit").read_text()


def test_the_gateway_builds_as_a_crate_of_its_own_and_retries_onto_a_real_server(
    tmp_path, generator
):
    crate = Path(shutil.copytree(ROOT / "examples/gateway", tmp_path / "gateway"))
    manifest = crate / "Cargo.toml"
    manifest.write_text(
        manifest.read_text().replace('path = "../../host"', f'git = "{ROOT.as_uri()}"')
    )
    # Only to choose the same versions of the dependencies.
    shutil.copy(ROOT / "Cargo.lock", crate)
    program = cargo("build", folder=crate) / "debug/gateway"
    with (crate / "spanloom.toml").open("a") as config:
        config.write('[outputs.otlp-json]\ntarget = "spans"\n')

    down = f"127.0.0.1:{free_port()}"
    command = [program, crate / "spanloom.toml", "127.0.0.1:0"]
    command += [f"{MODEL}=http://{down},{generator[0]}"]
    with running(command, tmp_path / "log", {"GATEWAY_ADMIN_TOKEN": "dummy"}) as gateway:
        url = gateway.logged(r"listening on (\S+)\n")
        chunks = list(
            openai.OpenAI(
                base_url=f"{url}/v1", api_key="dummy", max_retries=0
            ).chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": "Say hello."}],
                max_tokens=4,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
    assert gateway.process.returncode == 0, gateway.log()

    request, failed, answered = filed(crate / "spans")
    names = [f"chat {MODEL}", f"POST {down}", f"POST {generator[0].removeprefix('http://')}"]
    assert [span["name"] for span in (request, failed, answered)] == names
    assert failed["attributes"]["error.type"] == "upstream_unreachable"
    assert request["attributes"]["gateway.attempts"] == "2"
    tokens = request["attributes"]["gen_ai.usage.output_tokens"]
    assert int(tokens) == chunks[-1].usage.completion_tokens


@pytest.fixture(scope="module")
def dist():
    if not (folder := os.environ.get("SPANLOOM_DIST")):
        build(ROOT / ".ci/dist")
    return Path(folder or Path(required("CARGO_TARGET_DIR")) / "dist")


def test_the_crate_has_every_file_that_the_compiler_read(dist, tmp_path):
    _, crate = from_package(tmp_path)
    # Cargo's list of them, in Make's syntax.
    _, *inputs = (dist.parent / "glibc-2.28/release/spanloom.d").read_text().split()
    packaged = {(ROOT / "host" / path.relative_to(crate)).resolve() for path in crate.rglob("*")}
    assert inputs and {Path(path).resolve() for path in inputs} <= packaged


def wheel(request):
    (built,) = request.getfixturevalue("dist").glob(
        "spanloom-*-cp310-abi3-manylinux_2_28_x86_64.whl"
    )
    return built


def git_url(request):
    return f"git+{ROOT.as_uri()}#subdirectory=host/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_python_package_installs_with_its_command(source, tmp_path, request):
    env = {**os.environ, "MATURIN_PEP517_ARGS": shlex.join(["--profile=dev", *QUICK])}
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "new"], check=True)
    build(tmp_path / "new/bin/pip", "install", "-q", source(request), env=env)

    def run(program, *arguments):
        return run_bare(tmp_path / "new/bin" / program, *arguments, folder=tmp_path).stdout

    assert f"chat {MODEL}" in run("spanloom", "demo")
    program = "import spanloom; host = spanloom.Host(outputs={'waterfall': '-'}); "
    program += "host.request('r').llm_request(model='m')"
    assert "chat m" in run("python", "-c", program)
    (package,) = tmp_path.glob("new/lib/*/site-packages/spanloom")
    assert all(
        (package / name).exists() for name in ["py.typed", "_native.pyi", "_site/sitecustomize.py"]
    )
