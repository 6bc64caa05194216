"""What `encode --labels` writes goes into `datasets` and TRL's trainers as it is."""

import math
import sys
from copy import deepcopy
from types import ModuleType

import pytest

from tests.cli.command import run
from tests.datasets.data_sets import as_lines, encode, read_lines
from tests.support import HUB, load
from tokenlane import Renderer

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


def labelled(tmp_path, records, name, flag="--labels"):
    import datasets

    (tmp_path / "in.jsonl").write_text(as_lines(records))
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / name]
    run("encode", "smollm2", *files, flag, check=True)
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


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_dpo_trains_on_the_very_ids_that_are_served(tmp_path, name):
    from trl import DPOConfig, DPOTrainer

    records = [
        {"system": "Be brief.", "question": f"The {bird}?", "chosen": "Zib.", "rejected": "Moo."}
        for bird in BIRDS
    ]
    data_set = labelled(tmp_path, records, name, "--dpo")
    config = DPOConfig(tmp_path / "run", **SETTINGS)
    trainer = DPOTrainer(HUB["smollm2"], args=config, train_dataset=data_set)
    for column in ("prompt_ids", "chosen_ids", "rejected_ids"):
        assert trainer.train_dataset[column][:] == data_set[column][:]
    first, *_, last = losses(trainer)
    assert last < first / 2


def llama_factory(formatting, record, **attributes):
    """Its converter alone is imported, since the package's own start needs all of a trainer."""
    import llamafactory

    package = ModuleType("llamafactory.data")
    package.__path__ = [f"{llamafactory.__path__[0]}/data"]
    sys.modules.setdefault(package.__name__, package)
    from llamafactory.data.converter import get_dataset_converter
    from llamafactory.data.parser import DatasetAttr

    names = DatasetAttr("file", "birds", system="system", **attributes)
    found = get_dataset_converter(formatting, names, None)(record)
    prompt = [{"role": "system", "content": found["_system"]}, *found["_prompt"]]
    return [[*prompt, answer] for answer in found["_response"]]


def test_a_record_is_the_chats_that_llama_factory_and_trl_make_of_it(tmp_path):
    from trl.data_utils import extract_prompt, maybe_convert_to_chatml

    system = {"system": "Be brief."}
    alpaca = system | {"instruction": "Who?", "input": "", "history": [["Hi", "Hello."]]}
    turns = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Zib."}]
    pair = {"ranking": True, "chosen": "chosen", "rejected": "rejected"}
    moo = {"from": "gpt", "value": "Moo."}
    shapes = [
        ("alpaca", alpaca | {"output": "Zib."}, {"history": "history"}),
        ("alpaca", alpaca | {"chosen": "Zib.", "rejected": "Moo."}, pair | {"history": "history"}),
        ("sharegpt", system | {"conversations": turns * 2}, {}),
        (
            "sharegpt",
            system | {"conversations": turns[:1], "chosen": turns[1], "rejected": moo},
            pair,
        ),
    ]
    cases = [(record, llama_factory(kind, record, **names)) for kind, record, names in shapes]
    spoken = [
        turn | {"from": role} for turn, role in zip(turns, ("user", "assistant"), strict=True)
    ]
    converted = maybe_convert_to_chatml(deepcopy({"conversations": spoken}))
    cases.append(({"conversations": spoken}, [converted["messages"]]))
    inside = {side: [question("owl"), reply(side)] for side in ("chosen", "rejected")}
    parted = extract_prompt(inside)
    cases.append((inside, [parted["prompt"] + parted[side] for side in inside]))
    render = Renderer(load("smollm2")).render
    for record, chats in cases:
        [row] = encode(tmp_path / "in.jsonl", as_lines([record]), "--labels")
        ours = [row[name] for name in ("input_ids", "rejected_ids") if name in row]
        assert ours == [render(chat, add_generation_prompt=False).ids for chat in chats]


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
