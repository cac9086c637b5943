"""The table of vLLM's flags and variables, and what `serve` makes of it."""

import os
import re
from collections import Counter

import pytest

from asyncllm import AsyncLLM, StartupError
from asyncllm.cli.spelling import Arity, meanings_of, options_of
from asyncllm.cli.vllm.rows import Verdict
from asyncllm.cli.vllm.table import TABLE
from asyncllm.server import create_app
from asyncllm.server.api import fields
from tests.cli.conftest import run
from tests.cli.deployments import DEPLOYMENTS
from tests.promises.surface import commands
from tests.tiny_models import write_tiny_llama

OPTIONS = options_of(dict(commands())["asyncllm serve"].params)
NAME = re.compile(r"--[\w.-]+|VLLM_\w+")


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def start(invoke, monkeypatch, caplog):
    """Gives the plan or None, the names that the warning lists, and the errors."""

    def start(line, variables=""):
        caplog.clear()
        with monkeypatch.context() as patch:
            for variable in variables.split():
                patch.setenv(*variable.split("=", 1))
            result, *plans = invoke(line)
        assert bool(result.exit_code) != bool(plans), result.output
        assert "secret" not in result.output + caplog.text
        warnings = [record.getMessage() for record in caplog.records if "no effect here" in record.msg]
        assert len(warnings) <= 1
        errors = [text.removeprefix("error: ") for text in result.output.splitlines() if text.startswith("error: ")]
        return plans[0] if plans else None, NAME.findall("".join(warnings)), errors

    return start


def names(errors):
    return [NAME.search(error)[0] for error in errors]


def test_what_is_honoured_exists_and_what_exists_is_honoured():
    ours = {"--model", *OPTIONS, *(option.envvar for option in OPTIONS.values() if option.envvar)}
    honoured = {entry.name.partition(".")[0] for entry in TABLE.entries if entry.row.verdict is Verdict.HONOURED}
    assert honoured - ours == set()
    assert {entry.name for entry in TABLE.entries} & (ours - honoured) == set()
    assert {re.split("[=.]", row.note)[0] for row in TABLE.rows if row.verdict is Verdict.RENAMED} <= ours
    meanings = meanings_of(OPTIONS)
    assert [name for name, arity in TABLE.flags().items() if name in meanings and meanings[name].arity != arity] == []


def test_every_value_of_every_setting_has_one_row():
    counts = Counter((entry.name, value) for entry in TABLE.entries for value in entry.values or [None])
    assert [key for key, count in counts.items() if count > 1] == []
    assert [entry.name for entry in TABLE.entries if not TABLE.find(entry.name.partition(".")[0], "?")] == []


def test_the_limits_that_it_quotes_are_the_servers():
    for name, ours in [("STOP_STRINGS", fields.MAX_STOP_STRINGS), ("STOP_TOKEN_IDS", fields.MAX_STOP_TOKENS)]:
        verdicts = [TABLE.find(f"VLLM_MAX_{name}", str(value)).row.verdict for value in (ours - 1, ours)]
        assert verdicts == [Verdict.REFUSED, Verdict.NO_EFFECT]


def every_setting(verdict):
    """One command line and environment with each setting of that verdict, and a secret for each value."""
    entries = [one for one in TABLE.entries if one.row.verdict is verdict and not one.values and "*" not in one.name]
    flags = [one for one in entries if one.name.startswith("--") and "." not in one.name]
    line = " ".join(one.name + " secret" * (one.arity is not Arity.SWITCH) for one in flags)
    variables = [one.name for one in entries if one.name.startswith("VLLM_")]
    return f"{line} mine", " ".join(f"{name}=secret" for name in variables), {one.name for one in flags} | {*variables}


def test_all_that_has_no_effect_changes_nothing_under_one_warning(start):
    line, variables, expected = every_setting(Verdict.NO_EFFECT)
    plan, ignored, _ = start(line, variables)
    assert plan == start("mine")[0]
    assert set(ignored) == expected


def test_all_refusals_come_at_once(start):
    line, variables, expected = every_setting(Verdict.REFUSED)
    assert set(names(start(line, variables)[2])) == expected


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--middleware auth.Check", ""),
        ('--hf-overrides {"rope_scaling":null}', ""),
        ("--rope-theta 0", ""),
        ("--masked-token-ids 0", ""),
        ("--enable-ssl-refresh", ""),
        ("--runner draft", ""),
        ("--kv-cache-dtype auto --kv-cache-dtype fp8_e5m2", ""),
        ("--kv-cache-dtype-skip-layers 0 1 --kv-cache-dtype fp8", ""),
        ("--api-server-count 0", ""),
        ("--distributed-executor-backend external_launcher", ""),
        ("--nnodes 2 -tp 2", ""),
        ("--h11-max-header-count 127", ""),
        ("--structured-outputs-config.backend xgrammar --structured-outputs-config.disable_any_whitespace true", ""),
        ('--speculative-config {"method":"eagle","num_speculative_tokens":3}', ""),
        ('--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}', ""),
        ("", "VLLM_USE_MODELSCOPE=True"),
        ("", "VLLM_MAX_N_SEQUENCES=8"),
        ("--fail-on-environ-validation", "VLLM_MINE=secret"),
    ],
)
def test_what_would_change_answers_or_safety_is_refused(start, flags, variables):
    (name,) = names(start(f"mine {flags}", variables)[2])
    assert name.partition(".")[0] in (variables or flags)


@pytest.mark.parametrize(
    ("flags", "variables", "ignored"),
    [
        ("-tp 1 -pp=1 --kv-cache-dtype auto --runner pooling --load-format auto --tokenizer-mode AUTO", "", ""),
        ("--hf-token --hf-overrides {} --quantization None --dtype auto --rope-scaling= --no-headless", "", ""),
        ("--disable-custom-all-reduce -spec-draft-tp 1 --no-worker-use-ray", "", ""),
        ("-ep -spec-draft-tp 2", "", "--enable-expert-parallel --speculative-draft-tensor-parallel-size"),
        ("--root-path None --dtype= --max-num-queued-reqs None", "", ""),
        ("--async-scheduling --disable-log-requests", "VLLM_USE_MODELSCOPE=False VLLM_PLUGINS= VLLM_DP_SIZE=1", ""),
        ("--no-async-scheduling --load-format runai_streamer", "", "--async-scheduling --load-format"),
        (
            "-O3 -cc.mode=3 --h11-max-header-count 256",
            "",
            "--optimization-level --compilation-config --h11-max-header-count",
        ),
        ("--calculate-kv-scales --quantization-param-path a.json", "", "--quantization-param-path"),
        ("", "VLLM_ROCM_USE_AITER=1 VLLM_MODEL=secret VLLM_PORT=8000", "VLLM_MODEL VLLM_PORT VLLM_ROCM_USE_AITER"),
        ("", "VLLM_APIKEY=secret", "VLLM_APIKEY VLLM_API_KEY"),  # the second is the suggestion
        (
            "--fail-on-environ-validation",
            "VLLM_PORT=tcp://10.0.0.1:80 VLLM_SERVICE_HOST=10.0.0.1 VLLM_SERVICE_PORT_HTTP=80 VLLM_PORT_80_TCP_ADDR=a "
            "VLLM_ROUTER_PORT=tcp://10.0.0.2:80 VLLM_ROUTER_SERVICE_PORT=80",
            "",
        ),
    ],
)
def test_a_value_that_asks_for_nothing_new_starts(start, flags, variables, ignored):
    plain = start("mine")[0]
    assert start(f"mine {flags}", variables) == (plain, ignored.split(), [])


def test_a_setting_under_another_name_is_honoured_and_ours_wins(start):
    line = "mine --device-memory-utilization 0.5 --structured-outputs-config.reasoning_parser qwen3"
    plan = start(line, "VLLM_BATCH_INVARIANT=1 VLLM_ENABLE_RESPONSES_API_STORE=0")[0]
    assert (plan.engine.gpu_memory_utilization, plan.engine.exact) == (0.5, True)
    assert (plan.server.reasoning_parser, plan.server.response_store_bytes) == ("qwen3", 0)
    plan = start(f"{line} --gpu-memory-utilization 0.25 --no-exact", "VLLM_BATCH_INVARIANT=1")[0]
    assert (plan.engine.gpu_memory_utilization, plan.engine.exact) == (0.25, False)


@pytest.mark.parametrize(
    ("flags", "backend", "address"),
    [
        ("-tp 2", None, None),
        ("--tensor_parallel_size=2 --distributed-executor-backend ray", "ray", None),
        ("-tp 2 --worker-use-ray", "ray", None),
        ("-tp 2 --worker-use-ray --distributed-executor-backend mp", "mp", None),
        ("-tp 2 --ray-address 127.0.0.1:6379", "ray", "127.0.0.1:6379"),
    ],
)
def test_ranks_may_be_asked_for_in_any_of_vllms_ways(start, flags, backend, address):
    plan, ignored, _ = start(f"mine {flags}")
    assert (plan.engine.tensor_parallel_size, plan.engine.distributed_executor_backend) == (2, backend)
    assert (plan.ray_address, plan.fleet, ignored) == (address, None, [])


def test_replicas_do_not_overrule_a_backend_of_one_process(start):
    plan, _, _ = start("mine --replicas 2 -tp 2 --distributed-executor-backend uni")
    with pytest.raises(StartupError, match="uni has one process"):
        plan.engine.check()


@pytest.mark.parametrize(
    "line", ["cache warm FILE --model mine", "cache check mem://", "run-batch --model mine -i FILE"]
)
def test_the_other_commands_take_ranks_too(invoke, tmp_path, line):
    (file := tmp_path / "input").write_text(
        '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {}}'
    )
    name, _, line = line.replace("-i", f"-o {tmp_path}/output -i").replace("FILE", str(file)).partition(" ")
    (result,) = invoke(f"{line} -tp 2 --distributed-executor-backend uni", name)
    assert (result.exit_code, "uni has one process" in result.output) == (1, True), result.output


@pytest.mark.parametrize(
    "flags",
    [
        '-sc {"model":"small","num_speculative_tokens":3}',
        "--speculative-config.model small --speculative_config.num_speculative_tokens 3",
        "--spec-method draft_model --spec-model small --spec-tokens 3",
        "--speculative-model small --num-speculative-tokens 3",
        '--spec-tokens 3 --spec-model other -sc {"model":"small"}',
        "--config FILE",
    ],
)
def test_a_draft_model_may_be_given_in_any_of_vllms_ways(start, tmp_path, flags):
    (file := tmp_path / "flags.yaml").write_text("speculative_config:\n  model: small\n  num_speculative_tokens: 3")
    plan, ignored, _ = start(f"mine {flags.replace('FILE', str(file))} --kv-cache-dtype fp8_e4m3")
    assert (plan.engine.draft_model, plan.engine.kv_cache_dtype, ignored) == (("small", None, None, 3), "fp8_e4m3", [])


def test_guessing_from_the_text_needs_no_draft_model_and_a_method_that_we_lack_is_named(start):
    for flags in '-sc {"method":"ngram","model":null}', "--speculative-model [ngram] --num-speculative-tokens 5":
        assert start(f"mine {flags}")[0].engine.draft_model is None
    (error,) = start("mine --spec-method eagle --spec-model head")[2]
    assert error.startswith("--spec-method, other than draft_model or ngram")


@pytest.mark.parametrize("flag", ["--ssl-certfile=", "--ssl-certfile None", "--api-key=", "--ssl-ciphers="])
def test_an_empty_key_or_certificate_does_not_open_the_server(start, flag):
    assert start(f"mine {flag}")[0] is None


def test_a_file_is_judged_with_the_command_line_which_wins(start, tmp_path):
    (tmp_path / "flags.yaml").write_text("dcp: 2\nswap_space: 4\nmiddleware: []\nhf-overrides: {a: secret}")
    config = f"--config {tmp_path}/flags.yaml"
    errors = start(f"mine {config} -pp 2 --block-size 0 --tool-call-parser mine")[2]
    assert names(errors[:4]) == [
        "--pipeline-parallel-size",
        "--decode-context-parallel-size",
        "--hf-overrides",
        "--tool-call-parser",
    ]
    assert errors[4].startswith("block_size must be")
    assert start(f"mine {config} -dcp 1 --hf-overrides {{}}")[1:] == (["--swap-space"], [])
    assert names(start("mine -pp 2 --port many")[2]) == ["--pipeline-parallel-size", "--port"]


def test_warm_refuses_what_serve_refuses_in_their_file(invoke, tmp_path):
    (tmp_path / "flags.yaml").write_text("model: mine\nswap-space: 4\nrope-theta: 5")
    (result,) = invoke(f"warm --config {tmp_path}/flags.yaml absent.txt", "cache")
    assert (result.exit_code, names(result.output.splitlines())) == (1, ["--rope-theta"])


def test_refusals_need_neither_torch_nor_the_hub():
    result = run("serve", "org/model", "-n", 2, "-q", "quark", without=("torch", "huggingface_hub", "fastapi"))
    assert (result.returncode, names(result.stderr.splitlines())) == (1, ["--nnodes", "--quantization"])


def test_the_table_can_be_searched(invoke):
    lines = invoke("kv_cache_dtype", "vllm-flags")[0].output.splitlines()
    assert lines[0].startswith("Honoured")
    assert lines[1].startswith("  --kv-cache-dtype auto")
    assert "  --kv-cache-dtype (other values)" in lines
    assert "No effect" in invoke("VLLM_ROCM_USE_AITER", "vllm-flags")[0].output
    assert invoke("nothing-like-it", "vllm-flags")[0].exit_code == 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("deployed"), max_position_embeddings=131072)


@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=lambda one: one.source.split()[0])
def test_public_deployments_start_unless_they_ask_for_what_we_lack(
    start, model, mock_server, tmp_path, monkeypatch, deployment
):
    places = {"MODEL": str(model), "FOLDER": str(tmp_path), "STORE": mock_server.url}
    flags, variables = (re.sub("|".join(places), lambda one: places[one[0]], text) for text in deployment[1:3])
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("=", 1))
    plan, ignored, errors = start(flags)
    assert (ignored, names(errors)) == (deployment.ignored.split(), deployment.refused.split())
    if plan:
        llm = AsyncLLM.from_engine_args(plan.engine)
        try:
            create_app(llm, **plan.app_options(["*"]))
        finally:
            llm.shutdown()
