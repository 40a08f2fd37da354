"""What "To reproduce" keeps of a command line. All the credentials here are made up."""

import shlex

import pytest

from probes.cli.credentials import without_credentials

HEX = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize(
    "line",
    [
        "--tiny --source data/train.jsonl --tokenizer gpt2 train.py --lr 2e-5 --seed -1 --packing",
        "torchrun --nproc-per-node 2 --rdzv-endpoint localhost:29500 -m my.train --output_dir runs/2026-01-02",
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --teacher Qwen/Qwen3-30B-A3B-Instruct-2507",
        "--model_name_or_path=mistralai/Mixtral-8x7B-v0.1 --attn_implementation flash_attention_2",
        "--eos_token '<|im_end|>' --max_new_tokens 128 --token_budget 4096 --input_key question --use_auth_token true",
        "data.prompt_key=prompt actor.ppo_max_token_len_per_gpu=16384 +trainer.logger=[console]",
        f"--model_revision {HEX} --data https://example.org/train.jsonl --attn kernels-community/flash-attn2@main",
        """--generation '{"max_new_tokens": 5, "eos_token": "</s>"}' -k 5 --hub_token ''""",
    ],
)
def test_settings_are_kept(line):
    assert without_credentials(shlex.split(line)) == shlex.split(line)


@pytest.mark.parametrize(
    "line, kept",
    [
        ("--token abc --lr 1", "--token REDACTED --lr 1"),
        ("--hub_token=abc train.py", "--hub_token=REDACTED train.py"),
        ("--wandbApiKey abc x", "--wandbApiKey REDACTED x"),
        ("--db-password -abc=1 x", "--db-password REDACTED x"),
        ("--password 1234", "--password REDACTED"),
        ("-p abc", "-p REDACTED"),
        ("--api-keys abc def --lr 1", "--api-keys REDACTED REDACTED --lr 1"),
        ("--auth me abc --lr 1", "--auth REDACTED REDACTED --lr 1"),
        ("--use-auth-token --lr 1", "--use-auth-token --lr 1"),
        ("env HF_TOKEN=abc python", "env HF_TOKEN=REDACTED python"),
        ("++logger.wandb.key=abc HUB.SECRET abc", "++logger.wandb.key=REDACTED HUB.SECRET REDACTED"),
        ("--set=hub.token=abc --set a=1,secret=abc", "--set=REDACTED --set a=REDACTED"),
        ("""--storage '{"anon": false, "secret": "abc"}'""", "--storage REDACTED"),
        ("sh -c 'python train.py --token abc'", "sh -c REDACTED"),
        ("--extra 'Authorization: abc'", "--extra REDACTED"),
        ("--db postgres://me:a/b@c@host/db", "--db postgres://REDACTED@host/db"),
        ("--db=me:abc@host", "--db=REDACTED@host"),
        ("https://host/a.jsonl?sv=1&x=abc", "https://host/a.jsonl?REDACTED"),
        (f"--use_wandb {HEX}", "--use_wandb REDACTED"),
        (f"hf_{'aB' * 17} sk-proj-abcdefgh ghp_abcdefghij", "REDACTED REDACTED REDACTED"),
        ("wJalrXU/K7MDeNG/bPxRf1CY q3-Zx_9fKw2-Lm8Tq_", "REDACTED REDACTED"),
        ("dGhpcyBpcyBhIHNlY3JldDE= 123e4567-e89b-12d3-a456-426614174000", "REDACTED REDACTED"),
    ],
)
def test_credentials_are_blanked(line, kept):
    assert without_credentials(shlex.split(line)) == shlex.split(kept)


def test_a_path_that_exists_is_kept_unless_it_is_given_as_a_secret(tmp_path):
    (tmp_path / HEX).touch()
    path = str(tmp_path / HEX)
    words = ["--model", path, "--key-file", path, "--password", path]
    assert without_credentials(words) == [*words[:-1], "REDACTED"]
