"""The A/B's three symptoms, on a finished run's model beside the model that it started from."""

import gc
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from ..codes import finding
from ..dataset.crafted import crafted
from ..dataset.examples import Example
from ..errors import InputError, quote_without_data, require
from ..models.loading import auto_class, choose_device, choose_dtype, load
from ..models.model_files import explained, load_config, load_tokenizer
from ..report.wording import share
from ..results import Result
from ..runtime.introspect import backend, context_length
from ..training.finished.folder import FinishedRun
from ..training.finished.rebuild import RunFacts, examples_of, tokenizer_name
from .ab.scoring import NEW_TOKENS, symptoms

#: The examples that are scored, and the most tokens of each.
EXAMPLES = 40
LONGEST = 512
_PHRASES = {
    "fails_to_stop": "fails to stop after {} of answers",
    "runs_off_topic": "runs on to another topic after {}",
    "changes_after_unrelated": "changes {} of its answers after an unrelated example",
}
_NO_PROOF = (
    "Symptoms are no proof, either way: a sound run can show them, and one that leaked can lack them. "
    "They do not count towards the verdict."
)


def add_symptoms(result: Result, run: FinishedRun, facts: RunFacts, progress: Callable[[str], None]) -> None:
    """Measure the symptoms, and put them into a result. A failure to measure them does not cost the verdict."""
    try:
        measured = _measure(run, facts, progress)
    except Exception as error:  # Real weights may be absent, damaged or too large, and generating may fail.
        reason = str(error) if isinstance(error, InputError) else quote_without_data(error)
        result.findings.append(finding("symptoms", f"The symptoms were not measured. {reason}", severity="warning"))
        return
    clauses = []
    for name, phrase in _PHRASES.items():
        checkpoint = share(measured["checkpoint"][name]) or "unknown"
        base = share(measured["base"][name]) or "unknown"
        clauses.append(f"{phrase.format(checkpoint)} (base model: {base})")
    message = f"On {measured['examples']} {measured['origin']}, the checkpoint {'; '.join(clauses)}. {_NO_PROOF}"
    result.measures["symptoms"] = measured
    result.findings.append(finding("symptoms", message))


def _measure(run: FinishedRun, facts: RunFacts, progress: Callable[[str], None]) -> dict[str, Any]:
    """Return the share of the examples that shows each symptom, in `facts.base_model` and in the run's model."""
    base = facts.base_model
    assert base is not None
    trust = facts.trust_remote_code
    tokenizer = load_tokenizer(tokenizer_name(run, base) or base, trust_remote_code=trust)
    progress(f"measuring symptoms on {base}")
    model, _ = load(base, trust_remote_code=trust)
    _fit_vocabulary(model, tokenizer)
    origin, examples = _examples(facts, tokenizer, context_length(model.config))
    before, _ = symptoms(model, tokenizer, examples)

    progress(f"measuring symptoms on {run.saved}")
    with explained(str(run.saved), "weights"):
        if run.adapter:
            model = require("peft", "lora").PeftModel.from_pretrained(model, str(run.saved))
        else:
            attn = backend(model)
            del model  # Only one is held at a time.
            gc.collect()
            model = _load_checkpoint(run, attn, trust_remote_code=trust)
    after, _ = symptoms(model.eval(), tokenizer, examples)
    return {"base": before, "checkpoint": after, "examples": len(examples), "origin": origin}


def _load_checkpoint(run: FinishedRun, attn: str | None, *, trust_remote_code: bool) -> Any:
    """Load the run's model as `load` does, which would ask for a tokenizer beside it."""
    config = load_config(str(run.saved), trust_remote_code=trust_remote_code, allow_type=False)
    options = {"attn_implementation": attn, "trust_remote_code": trust_remote_code}
    model = auto_class(config).from_pretrained(str(run.saved), **options)
    device = choose_device(None)
    return model.to(device, choose_dtype(None, config, device))


def _fit_vocabulary(model: Any, tokenizer: Any) -> None:
    """Give the base model room for the tokens that the run added."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


def _examples(facts: RunFacts, tokenizer: Any, context: int | None) -> tuple[str, list[Example]]:
    """Return what the examples are, and the examples: held-out ones if there are any."""
    if "eval" in facts.sources:
        origin = "examples of --eval-source"
        examples = examples_of(facts.sources["eval"], tokenizer)
    elif "train" in facts.sources:
        origin = "examples that it was trained on (--eval-source gives held-out ones)"
        examples = examples_of(facts.sources["train"], tokenizer)
    else:
        origin = "made-up sentences (--eval-source gives examples like the run's)"
        examples = islice(map(Example, crafted(tokenizer)), 9)
    room = (context or 2 * LONGEST) - NEW_TOKENS
    longest = min(LONGEST, room // 2)  # One example is put before another.
    usable = (example for example in examples if len(example.ids) > 1)
    cut = [replace(example, ids=example.ids[:longest]) for example in islice(usable, EXAMPLES)]
    if len(cut) < 2:
        raise InputError("The symptoms need at least two examples. Give more, or leave out --base-model.")
    return origin, cut
