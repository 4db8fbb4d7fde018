"""Wrong jobs, and the command as it is installed."""

import os
import subprocess
import sys

import pytest

import omni_batch
from omni_batch.config.load import ROOT, job_files, load_job

# Fails the command if it imports torch.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from omni_batch.cli import main; main()"


def command(*arguments, folder, program=("-c", WITHOUT_TORCH), **options):
    done = subprocess.run(
        [sys.executable, *program, *arguments], cwd=folder, capture_output=True, text=True, **options
    )
    return done.returncode, done.stdout + done.stderr


def test_help_lists_bundled_jobs_and_the_users_own(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/mine.yaml").write_text("# My own job.\n")
    status, printed = command("--help", folder=tmp_path)
    assert status == 0 and "caption" in printed and "My own job." in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the job"),
        ("job=captoin", "Did you mean 'caption'"),
        ("job=missing.yaml", "missing.yaml"),
        ("job=caption ++promt.user=x", "Did you mean 'prompt'"),
        ("job=caption embeddings.image_vec.pool=max", "embeddings.image_vec.pool"),
        ("job=caption prompt.text=x", "exactly one of"),
        ("job=caption prompt.images=imag", "Did you mean 'image'"),
        ("job=caption prompt.user='{{questoin}}'", "Did you mean 'question'"),
        ("job=caption source.path=nowhere/*.parquet", "source.path"),
        ("job=caption output.keep=[nam]", "Did you mean 'name'"),
        ("job=caption embeddings.generation={}", "two output columns"),
        ("job=caption run.shard=2/2", "run.shard"),
    ],
)
def test_a_wrong_job_exits_2_without_torch_and_writes_nothing(tmp_path, arguments, message):
    status, printed = command(*arguments.split(), folder=tmp_path)
    assert status == 2 and message in printed and "Traceback" not in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engine.max_model_length": 64}, "engine.max_model_length.*Did you mean 'max_model_len'"),
        ({"sampling.temprature": 0}, "sampling.temprature.*Did you mean 'temperature'"),
        ({"embeddings.vec": {"layer": 9}}, "embeddings.vec: layer 9"),
    ],
)
def test_what_only_vllm_can_tell_is_refused_before_weights_load(tmp_path, tiny_model, overrides, message):
    with pytest.raises(omni_batch.JobError, match=message):
        omni_batch.run("chat", model={"name": tiny_model}, output={"path": tmp_path}, **overrides)
    assert "load model" not in next(tmp_path.glob(".omni_batch/logs/*")).read_text()


@pytest.mark.parametrize("name", job_files())
def test_each_bundled_job_is_valid_and_finds_its_data(name):
    assert all(map(os.path.exists, load_job(name).source.path))


def test_python_overrides_stay_text():
    assert load_job("caption", overrides={"prompt.user": "${x}"}).stages[0].prompt.user == "${x}"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_bundled_and_own_jobs(tmp_path, tiny_model, origin):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if origin == "wheel":
        subprocess.run([*uv, "build", "--wheel", "--out-dir", tmp_path / "dist", ROOT], check=True)
        (package,) = (tmp_path / "dist").glob("*.whl")
        job = ["job=chat", f"model.name={tiny_model}"]
    else:
        package = f"git+file://{ROOT}"
        (tmp_path / "rows.csv").write_text("text\na\nb\nc\n")
        own = (
            f"model: {{name: {tiny_model}}}\nsource: {{path: rows.csv}}\nprompt: {{user: '{{{{ text }}}}'}}\n"
        )
        (tmp_path / "own.yaml").write_text(own + "output: {path: out}\n")
        job = ["job=own.yaml"]
    site = tmp_path / "site"
    subprocess.run(
        [*uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, package],
        check=True,
    )
    options = {"folder": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    _, home = command(program=("-c", "from omni_batch.config.load import ROOT; print(ROOT)"), **options)
    status, printed = command(*job, program=(site / "bin/omni-batch",), **options)

    assert home.strip() == str(site / "omni_batch")
    assert status == 0 and "complete: 3 of 3 rows, 0 errors" in printed
