import os
import pathlib
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from bench import ab, common
from bench.compare import fingerprint as prints
from bench.compare import sides, stats, worker, workloads

ROOT = pathlib.Path(__file__).resolve().parents[2]

TINY = ["--size", "64", "--steps", "2", "--trials", "6", "--seconds", "0.001"]


@pytest.fixture
def nothing_left(tmp_path, monkeypatch):
    """Fails the test if it leaves a process or a temporary file."""
    folder, started, popen = tmp_path / "temporary", [], subprocess.Popen
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def record(*args, **options):
        started.append(popen(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    yield
    assert all(process.returncode is not None for process in started)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(("n", "low", "high"), [(6, 1, 6), (9, 2, 8), (20, 6, 15), (100, 40, 61)])
def test_the_interval_has_the_ranks_of_the_sign_test(n, low, high):
    samples = np.random.default_rng(0).permutation(n) + 1
    assert stats.median_interval(samples) == ((n + 1) / 2, low, high)


@pytest.mark.parametrize("noise", ["normal", "standard_cauchy", "exponential"])
def test_the_interval_covers_the_median_whatever_the_distribution(noise):
    median = np.log(2) if noise == "exponential" else 0
    runs = getattr(np.random.default_rng(0), noise)(size=(2000, 20))
    covered = [low <= median <= high for _, low, high in map(stats.median_interval, runs)]
    assert np.mean(covered) == pytest.approx(0.9586, abs=0.014)  # exact for 20 samples; 3 standard errors


@pytest.mark.parametrize(("confidence", "needed"), [(0.9, 5), (0.95, 6), (0.99, 8)])
def test_too_few_trials_says_how_many_are_needed(confidence, needed):
    stats.median_interval(range(needed), confidence)
    with pytest.raises(ValueError, match=f"at least {needed} trials"):
        stats.median_interval(range(needed - 1), confidence)


def test_each_side_leads_once_in_every_two_trials():
    order = stats.balanced_order(20, seed=1)
    assert all({order[k], order[k + 1]} == {(0, 1), (1, 0)} for k in range(0, 20, 2))
    assert order == stats.balanced_order(20, seed=1) != stats.balanced_order(20, seed=2)
    assert len(stats.balanced_order(7, seed=1)) == 7


def results(seed=0):
    rng = np.random.default_rng(seed)
    return {"q": rng.normal(size=(500, 3)), "v": rng.normal(size=(500, 3)), "contacts": 200}


def reported(capsys, speedup, *, program="other", noise=0.02, **changes):
    """The report on synthetic trials, on a machine that slows down threefold while they run."""
    rng, drift = np.random.default_rng(0), np.linspace(1, 3, 20)
    timings = [common.Timing(tuple(drift * rng.lognormal(0, noise, 20) / speed)) for speed in (1, speedup)]
    facts = [
        {"set_up": 1.0, "fingerprint": {"program": name}, "summary": stats.summarise(results() | change)}
        for name, change in (("same", {}), (program, changes))
    ]
    return ab.report(facts, timings, ab.parse_arguments([]), tolerance=0.01), capsys.readouterr().out


@pytest.mark.parametrize(
    ("speedup", "noise", "verdict"),
    [
        (1.1, 0.02, "B is faster: 1."),
        (0.9, 0.02, "B is slower: 0."),
        (1.0, 0.02, "no difference\n"),
        (1.05, 0.3, "no difference\n"),  # lost in the noise
        (1.01, 0.001, "no difference\n"),  # significant, but within the margin
    ],
)
def test_verdicts(capsys, speedup, noise, verdict):
    agree, printed = reported(capsys, speedup, noise=noise)
    assert agree and f"Verdict: {verdict}" in printed


def test_identical_programs_have_no_gain_whatever_the_timings_say(capsys):
    agree, printed = reported(capsys, 2.0, program="same")
    assert agree and printed.endswith("Verdict: no difference (identical programs)\n")
    assert "Speed of B" not in printed


@pytest.mark.parametrize(
    "change",
    [
        {"q": results()["q"] + [0, 0.05, 0]},
        {"v": results()["v"] * 1.05},
        {"v": results()["v"] * [1, 1, np.nan]},
        {"v": results()["v"][:, :2]},
        {"contacts": 190},
        {"contacts": 0},
    ],
)
@pytest.mark.parametrize("program", ["same", "other"])
def test_a_wrong_answer_has_no_speed(capsys, change, program):
    agree, printed = reported(capsys, 2.0, program=program, **change)
    assert not agree and "DISAGREE" in printed
    assert "faster" not in printed and "interval" not in printed


def test_round_off_and_a_grazing_contact_are_no_disagreement(capsys):
    assert reported(capsys, 1.0, q=results()["q"].astype(np.float32), contacts=201)[0]


def test_contacts_are_counted_across_periodic_faces_only():
    r, rad = np.array([[0.2, 0.2], [9.9, 0.2], [0.2, 9.9], [5, 5], [5, 5.9]]), np.array([0.5] * 4 + [0.3])
    assert workloads.count_contacts(r, rad, np.array([10.0, 0])) == 1


def program_text(name, factor):
    def item(x):
        return factor * x

    def whole(x):
        return {name: jax.jit(item)(ps.kernel(item, backend="cpu")(x))}

    item.__name__ = item.__qualname__ = whole.__name__ = name
    return jax.jit(whole).lower(jnp.ones(8)).as_text()


def test_the_fingerprint_sees_a_kernels_code_but_no_names():
    first, other = program_text("first", 2.0), program_text("first", 3.0)
    renamed = program_text("second", 2.0).replace("pallas_sim_first", "pallas_sim_second")
    assert first != renamed
    assert prints.canonical_program(first) == prints.canonical_program(renamed)
    kernels = [
        [line for line in prints.canonical_program(text).splitlines() if "custom_call" in line]
        for text in (first, other)
    ]
    assert kernels[0] != kernels[1]


def test_the_fingerprint_sees_what_acts_after_lowering(tmp_path):
    folder = tmp_path / "kernels" / "cpu"
    folder.mkdir(parents=True)

    def take(runtime="ret i32 0", machine="level = 2", skin=0.1, **environment):
        (folder / "runtime.ll").write_text(runtime)
        (folder / "machine.py").write_text(machine)
        return prints.fingerprint("module @f {}", [np.float32(skin)], tmp_path, environment)

    base = take()
    assert take("  ret i32 0 ; done", '"""LLVM."""\nlevel = 2  # why', UNREAD="1", XLA_FLAGS="") == base
    assert prints.changed(base, take(runtime="ret i32 1")) == ["runtime.ll"]
    assert prints.changed(base, take(machine="level = 3")) == ["machine.py"]
    assert prints.changed(base, take(skin=0.2)) == ["parameters"]
    assert prints.changed(base, take(XLA_FLAGS="--xla_cpu_enable_fast_math=true")) == ["environment"]


def test_a_parameter_that_the_program_never_reads_does_not_count():
    system = {"absent": None, "read": jnp.float32(2), "unread": jnp.float32(3)}
    program = jax.jit(lambda x, system: x * system["read"]).lower(1.0, system).compile()
    assert worker.used_parameters(program, system) == [2]


def test_another_copy_of_the_library_is_refused(tmp_path):
    worker.require_copy(pathlib.Path(ps.__file__).parent)
    with pytest.raises(ImportError, match="uninstall that copy"):
        worker.require_copy(tmp_path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fluid", "unknown workload 'fluid'; choose from robot"),
        ("-a speed=11", "'speed=11' is not a setting"),
        ("-b precision=half", "choose float32 or float64"),
        ("-b skin=thin", "give a length"),
        ("gas -b solver=cg", "name the workload robot"),
        ("--model cartpole", "name the workload robot"),
        ("--trials 5", "at least 6 trials"),
        ("--confidence 95", "between 0 and 1"),
        ("--size 0", "above 0"),
        ("-b rev=no-such-revision", "no-such-revision"),
        ("-a PYTHONHASHSEED=never", "died (exit status 1); check its revision and environment variables"),
        ("--timeout 0.001", "raise --timeout"),
    ],
)
def test_bad_input_names_the_cure(words, message, capsys, nothing_left):
    assert ab.main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_a_worker_imports_the_revision_and_not_the_installed_copy(tmp_path, nothing_left):
    repository = tmp_path / "repository"
    (repository / "pallas_sim").mkdir(parents=True)
    (repository / "pallas_sim" / "__init__.py").write_text("print('noise'); raise RuntimeError('committed')")
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in ("init -q", "add .", "commit -q -m test"):
        subprocess.run([*git, *command.split()], cwd=repository, env=clean, check=True)
    (repository / "pallas_sim" / "__init__.py").write_text("raise RuntimeError('edited')")
    variant = sides.parse_variant(["rev=HEAD", f"PYTHONPATH={ROOT}"])
    with (
        pytest.raises(sides.Failure, match="RuntimeError: committed"),
        sides.library(variant.rev, repository) as package,
        sides.worker("A", variant, package, timeout=300) as process,
    ):
        process.ask(package=str(package))


def test_an_a_a_run_reports_no_difference(capsys, nothing_left):
    pytest.importorskip("casadi")
    assert ab.main(["casadi", *TINY]) == 0
    assert capsys.readouterr().out.endswith("Verdict: no difference (identical programs)\n")


@pytest.mark.slow
def test_results_that_disagree_fail_the_run(capsys, nothing_left):
    pytest.importorskip("casadi")
    assert ab.main(["casadi", *TINY, "-b", "precision=float64", "--tolerance", "0"]) == 1
    assert "no gain is reported" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "changed"), [("robot -b solver=cg", "program"), ("gas --steps 100 -b skin=0.16", "parameters")]
)
def test_a_setting_reaches_the_program_and_keeps_the_results(words, changed, capsys, nothing_left):
    assert ab.main([*TINY, *words.split()]) == 0
    assert changed in capsys.readouterr().out.partition("Fingerprints: differ in")[2].splitlines()[0]
