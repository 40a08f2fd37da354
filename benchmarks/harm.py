"""What a leak costs where neighbours are alike, beside the same examples shuffled.

Each data set is made of groups of four examples. For each seed, groups are drawn anew, and a model is fine-tuned for
one epoch, isolated and naively packed, with the groups kept together and with the examples shuffled. The split, the
steps, the trainer and the scoring are the A/B's. To save time, the vocabulary is cut to the tokens of the data.

WordNet 3.0 is Princeton University's (`apt install wordnet-base`). `seed_tasks.jsonl` is by Self-Instruct's authors.
"""

import argparse
import copy
import json
import random
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
import transformers

import probes
from probes.dataset.overlap import OverlapCount
from probes.dataset.source import Source, read_examples
from probes.studies.ab import scoring
from probes.studies.ab.arms import Settings, arm_trainer, collate, switch_off_noise, train
from probes.studies.ab.splitting import Split

GROUP_SIZE = 4
GROUPS = 384
SETTINGS = Settings(batch_size=16, learning_rate=1e-4, length=512, example_length=64, held_out=128)
ORDERS = {"groups": "together", "shuffled": "shuffled"}
MODES = {"isolated": "position-ids", "leaks": "naive"}


@dataclass
class Noun:
    words: list[str]
    definition: str
    hypernym: str | None

    def row(self, word):
        return {"prompt": f"Define {word}:", "completion": f" {self.definition}"}


def read_nouns(folder):
    for line in (folder / "data.noun").read_text().splitlines():
        if line.startswith(" "):  # The licence.
            continue
        head, _, gloss = line.partition(" | ")
        fields = head.split()
        word_count = int(fields[3], 16)
        words = [word.replace("_", " ") for word in fields[4 : 4 + 2 * word_count : 2]]
        hypernym = fields[fields.index("@") + 1] if "@" in fields else None
        yield Noun(words, gloss.partition(";")[0].strip(), hypernym)


def wordnet_groups(folder):
    """Return three ways to group WordNet's definitions of nouns, each as a list of groups of rows."""
    synonyms = []
    by_word = defaultdict(list)
    by_hypernym = defaultdict(list)
    for noun in read_nouns(folder):
        synonyms.append([noun.row(word) for word in noun.words])
        for word in noun.words:
            by_word[word].append(noun.row(word))
        if noun.hypernym:
            by_hypernym[noun.hypernym].append(noun.row(noun.words[0]))
    ways = {"one answer": synonyms, "one topic": by_hypernym.values(), "one prompt": by_word.values()}
    return {name: [rows[:GROUP_SIZE] for rows in groups if len(rows) >= GROUP_SIZE] for name, groups in ways.items()}


def repeated_tasks(path):
    """Return each of Self-Instruct's tasks four times over, as upsampling would."""
    return [[json.loads(line)] * GROUP_SIZE for line in path.read_text().splitlines()]


def write_sample(groups, count, seed, path):
    drawn = random.Random(seed).sample(groups, min(count, len(groups)))
    lines = [json.dumps(row | {"group": number}) for number, rows in enumerate(drawn) for row in rows]
    path.write_text("\n".join(lines) + "\n")


def sampled_examples(groups, seed, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.jsonl"
        write_sample(groups, GROUPS, seed, path)
        examples = list(read_examples(Source(str(path), group_column="group"), tokenizer))
    cut = [replace(example, ids=example.ids[: SETTINGS.example_length]) for example in examples]
    return [example for example in cut if len(example.ids) > example.first_target]


def cut_vocabulary(model, examples):
    """Return a copy of the model that knows only the examples' tokens, and the examples in its ids."""
    tokens = sorted({0}.union(*(example.ids for example in examples)))
    new_ids = {token: index for index, token in enumerate(tokens)}
    small = copy.deepcopy(model)
    small.resize_token_embeddings(len(tokens))
    with torch.no_grad():
        small.get_input_embeddings().weight.copy_(model.get_input_embeddings().weight[tokens])
        small.get_output_embeddings().weight.copy_(model.get_output_embeddings().weight[tokens])
    return small, [replace(example, ids=[new_ids[token] for token in example.ids]) for example in examples]


def confirm_verdicts(model, examples):
    for verdict, mode in MODES.items():
        batch, lengths = collate(examples[:3], mode, SETTINGS.length, model.dtype)
        found = probes.check(model, batch, lengths, diagnose=False).verdict
        if found != verdict:
            raise SystemExit(f"With this model, {mode} should give the verdict {verdict}, but gives {found}.")


def fine_tune(model, split, mode, seed):
    """Return the mean training loss, and the mean loss of the held-out examples, each alone."""
    model = copy.deepcopy(model)
    switch_off_noise(model)
    curve = train(arm_trainer(model, split.steps(seed), mode, split.settings, seed), lambda step: None)
    return {"train": fmean(curve.losses), "held_out": fmean(scoring.losses(model.eval(), split.held_out))}


def run_seed(model, examples, seed):
    model, examples = cut_vocabulary(model, examples)
    if seed == 0:
        confirm_verdicts(model, examples)
    overlap = OverlapCount(SETTINGS.length)
    for example in examples:
        overlap.add(example)
    shares = overlap.entry()
    result = {"groups": {"copyable": shares["in_order"]}, "shuffled": {"copyable": shares["shuffled"]}}
    steps = len(Split.of(examples, SETTINGS).training) // SETTINGS.batch_size
    for order in ORDERS:
        split = Split.of(examples, replace(SETTINGS, order=order, steps=steps))
        for verdict, mode in MODES.items():
            result[order][verdict] = fine_tune(model, split, mode, seed)
    return result | {"steps": steps}


def spread(values):
    bounds = scoring.interval(values)
    return f"{fmean(values):+.3f}" + (f" ± {(bounds[1] - bounds[0]) / 2:.3f}" if bounds else "")


def gaps(runs, order, loss):
    return [run[order]["leaks"][loss] - run[order]["isolated"][loss] for run in runs]


def print_table(results):
    print("Loss per token, naive minus isolated, with 95% intervals over seeds.\n")
    print("| Group | Order | Copyable | Isolated, held out | Held out | Each seed | Training |\n" + "|---" * 7 + "|")
    for name, runs in results.items():
        for order, label in ORDERS.items():
            harm = gaps(runs, order, "held_out")
            cells = [
                name,
                label,
                f"{fmean(run[order]['copyable'] for run in runs):.1%}",
                f"{fmean(run[order]['isolated']['held_out'] for run in runs):.3f}",
                spread(harm),
                " ".join(f"{value:+.3f}" for value in harm),
                spread(gaps(runs, order, "train")),
            ]
            print(f"| {' | '.join(cells)} |")
    print()
    for name, runs in results.items():
        pairs = zip(gaps(runs, "groups", "held_out"), gaps(runs, "shuffled", "held_out"), strict=True)
        extra = spread([together - shuffled for together, shuffled in pairs])
        print(f"{name}, {runs[0]['steps']} steps: harm together minus harm shuffled is {extra}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="the folder of data.noun")
    parser.add_argument("--self-instruct", type=Path, metavar="FILE", help="seed_tasks.jsonl, for one more data set")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save each seed's losses there, and reuse them")
    args = parser.parse_args()
    if not (args.wordnet / "data.noun").exists():
        parser.error(f"{args.wordnet} has no data.noun. Install wordnet-base, or pass --wordnet.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    data = wordnet_groups(args.wordnet)
    if args.self_instruct:
        data["repeats"] = repeated_tasks(args.self_instruct)
    model, tokenizer = probes.load(args.model, dtype="float32", device="cpu")
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.keep or Path(temporary)) / Path(args.model).name
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(args.seeds):
            for name, groups in data.items():
                path = folder / f"{name}-{seed}.json"
                if not path.exists():
                    path.write_text(json.dumps(run_seed(model, sampled_examples(groups, seed, tokenizer), seed)))
                results[name].append(json.loads(path.read_text()))
    print_table(results)


if __name__ == "__main__":
    main()
