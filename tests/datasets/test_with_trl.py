"""What `encode --labels` writes goes into `datasets` and TRL's trainers as it is."""

import math

import pytest

from tests.cli.command import run
from tests.datasets.data_sets import as_lines, read_lines
from tests.support import HUB

pytestmark = pytest.mark.peers
BIRDS = ["owl", "lark", "wren", "heron"]
SETTINGS = {
    "max_steps": 4,
    "per_device_train_batch_size": len(BIRDS),
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "learning_rate": 1e-4,
    "save_strategy": "no",
    "report_to": "none",
}


def question(bird):
    return {"role": "user", "content": f"What does the {bird} say{'?' * len(bird)}"}


def reply(text):
    return {"role": "assistant", "content": text}


def labelled(tmp_path, records, name):
    import datasets

    (tmp_path / "in.jsonl").write_text(as_lines(records))
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / name]
    run("encode", "smollm2", *files, "--labels", check=True)
    builder = "parquet" if name.endswith("parquet") else "json"
    options = {"data_files": str(tmp_path / name), "cache_dir": tmp_path / "cache"}
    return datasets.load_dataset(builder, split="train", **options)


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl.gz"])
def test_sft_trains_on_the_replies_alone(tmp_path, name):
    from trl import SFTConfig, SFTTrainer

    chats = [{"id": bird, "messages": [question(bird), reply(f"Zib {bird}.")]} for bird in BIRDS]
    data_set = labelled(tmp_path, chats, name)
    config = SFTConfig(tmp_path / "run", **SETTINGS)
    trainer = SFTTrainer(HUB["smollm2"], config, train_dataset=data_set)
    batch = next(iter(trainer.get_train_dataloader()))
    trained = {trainer.processing_class.decode(row[row != -100]) for row in batch["labels"]}
    assert trained == {f"Zib {bird}.<|im_end|>" for bird in BIRDS}
    first, *_, last = losses(trainer)
    assert last < first / 2


def test_a_reward_model_trains_on_preferences(tmp_path):
    from trl import RewardConfig, RewardTrainer

    records = [
        {"prompt": [question(bird)], "chosen": [reply("Zib.")], "rejected": [reply("Moo.")]}
        for bird in BIRDS
    ]
    data_set = labelled(tmp_path, records, "out.parquet")
    config = RewardConfig(tmp_path / "run", **SETTINGS)
    trainer = RewardTrainer(HUB["smollm2"], config, train_dataset=data_set)
    assert trainer.train_dataset["rejected_ids"][0] == data_set["rejected_ids"][0]
    assert losses(trainer)[-1] < math.log(2)


def test_a_parquet_file_that_datasets_wrote_is_read(tmp_path):
    import datasets

    # Messages with different keys are stored with nulls, or as JSON.
    records = [{"messages": [question(bird), reply("Zib.") | {"weight": 1}]} for bird in BIRDS]
    expected = labelled(tmp_path, records, "out.jsonl").to_list()
    as_json = datasets.Features({"messages": datasets.List(datasets.Json())})
    for features in (None, as_json):
        datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "in.parquet")
        done = run("encode", "smollm2", "--input", tmp_path / "in.parquet", "--labels")
        assert read_lines(done.stdout) == expected
