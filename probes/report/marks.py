"""What the figures and the page point out: the worst pair of tokens, and heads that only use an attention sink."""

from typing import Any, NamedTuple

from ..results import Result

#: A head counts as an attention sink where this much of its crossing is on first tokens and EOS.
SINK_SHARE = 0.9


class WorstPair(NamedTuple):
    """The pair that the finding names. Nothing else in a figure is called the worst."""

    #: Indices into the flattened batch: the token that is affected, and the token that it depends on.
    query: int
    key: int
    #: Their examples, as the figures number them.
    reader: int
    source: int
    #: How many other tokens of the reader are affected as much, to three digits.
    ties: int


def worst_pair(result: Result) -> WorstPair | None:
    tokens = result.measures.get("worst_tokens")
    evidence = result.evidence
    if not tokens or "width" not in evidence:
        return None
    query, key = (row * evidence["width"] + place for row, place in (tokens["reader"], tokens["source"]))
    reader, source = evidence.get("worst_pair") or result.measures["worst_pair"]
    changes = evidence.get("reach", [0])
    return WorstPair(query, key, reader, source, ties=changes.count(max(changes)) - 1)


def token_name(evidence: dict[str, Any], token: int) -> str:
    """Return "token 21" for an index into the flattened batch, with its row if there are several."""
    row, place = divmod(token, evidence["width"])
    if len(evidence["owner"]) == evidence["width"]:
        return f"token {place}"
    return f"token {place} of row {row}"


def sink_heads(layer: dict[str, Any]) -> list[bool]:
    """Return, for each head, whether nearly all that it sends where it must not goes to an attention sink."""
    shares = zip(layer["crossing"], layer["future"], layer["sinks"], strict=True)
    return [on_sinks > 0 and on_sinks >= SINK_SHARE * (crossing + future) for crossing, future, on_sinks in shares]
