"""lm-eval scores the real model through our server as it does through transformers."""

import json

import pytest
import yaml

from asyncllm.checkpoints.folder import find_folder
from tests.servers import EngineServer

# The first choice is the right one.
QUESTIONS = {
    "The capital of France is": ["Paris", "Rome", "Berlin"],
    "Water freezes at zero degrees": ["Celsius", "Fahrenheit", "Kelvin"],
    "Two plus two equals": ["four", "five", "twenty-two"],
    "The opposite of hot is": ["cold", "warm", "loud"],
    "Bees make": ["honey", "milk", "silk"],
    "The capital of Burkina Faso is": ["Ouagadougou", "Accra", "Dakar"],
    "Seventeen times nineteen equals": ["323", "313", "100"],
    "In French, a coffee is un": ["café", "thé", "gâteau"],
}
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[0]}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    data = {"data_files": {"test": str(folder / "questions.jsonl")}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    return ",".join(str(folder / f"{name}.yaml") for name in TASKS)


@pytest.mark.timeout(900)
def test_scores_equal_those_of_transformers(tool, real_model, tmp_path):
    model, tasks = find_folder(real_model), write_tasks(tmp_path)

    def evaluate(back_end, settings):
        options = ["--model", back_end, "--model_args", settings, "--device", "cpu", "--batch_size", 4]
        tool("lm-eval", "run", *options, "--tasks", tasks, "--log_samples", "--output_path", back_end)
        (results,) = (tmp_path / back_end).rglob("results_*.json")
        answers = {}
        for task in TASKS:
            (samples,) = (tmp_path / back_end).rglob(f"samples_{task}_*.jsonl")
            lines = samples.read_text().splitlines()
            answers[task] = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
        return json.loads(results.read_text())["results"], answers

    with EngineServer(model, "--dtype", "float32", "--served-model-name", "ours") as server:
        settings = f"model=ours,base_url={server.url}/v1/completions,tokenizer={model},max_retries=1"
        our_scores, ours = evaluate("local-completions", settings)
    their_scores, theirs = evaluate("hf", f"pretrained={model},dtype=float32")

    assert len(ours["pick"]) == 3 * len(QUESTIONS)
    assert [float(one) for one, _ in ours["pick"]] == pytest.approx([float(one) for one, _ in theirs["pick"]], abs=1e-3)
    assert [greedy for _, greedy in ours["pick"]] == [greedy for _, greedy in theirs["pick"]]
    assert ours["write"] == theirs["write"]
    for task, metric in (("pick", "acc"), ("pick", "acc_norm"), ("write", "exact_match"), ("read", "bits_per_byte")):
        score = our_scores[task][f"{metric},none"]
        assert 0 < score == pytest.approx(their_scores[task][f"{metric},none"], rel=1e-4)
