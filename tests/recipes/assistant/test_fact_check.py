import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, pipeline

from inkgpt.recipes.assistant.classifier import Classifier
from inkgpt.recipes.assistant.fact_check import FactChecker, in_context, read_documents
from inkgpt.recipes.assistant.retrieval import PASSAGE_BYTES, Index, passages_of, terms
from inkgpt.recipes.assistant.sentences import claims_of

DOCUMENTS = [
    ("tower.md", "The Harwick tower is on an island. The Harwick tower was built in 1874."),
    ("桥.txt", "青澜大桥于2009年通车。青澜大桥全长3200米。"),
    ("cafe.txt", "The cafe was busy in the morning."),
]


class WordEntailment:
    """Supports a claim whose words the premise has, and like a real model, calls anything else a contradiction."""

    name, labels, limit = "words", ["contradiction", "neutral", "entailment"], 512

    def length(self, *texts):
        return sum(map(len, texts))

    def probabilities(self, premises, claims):
        follows = (set(terms(claim)) <= set(terms(premise)) for premise, claim in zip(premises, claims, strict=True))
        return torch.tensor([[0.0, 0.125, 0.875] if one else [0.875, 0.125, 0.0] for one in follows])


@pytest.mark.parametrize(
    ("reply", "claims"),
    [
        (
            "Dr. J. Lee paid $3.50 in the U.S. last May. It was\ncheap! Why?",
            ["Dr. J. Lee paid $3.50 in the U.S. last May.", "It was cheap!"],
        ),
        ("他说：“桥长3.2公里。”对吗？它很\n新。", ["他说：“桥长3.2公里。”", "它很新。"]),
        (
            "# Facts\nHere they are:\n1. **One** is odd\n- Two is even\n```\nx = 1. Y\n```\n---",
            ["One is odd", "Two is even"],
        ),
        ("It opened in\n1874. It shut.", ["It opened in 1874.", "It shut."]),
        ("It opened in 1874, and had these parts:", ["It opened in 1874, and had these parts:"]),
    ],
)
def test_claims(reply, claims):
    assert claims_of(reply) == claims


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["Word ", "end. ", "墨" * 90, "。", "\n", "\n\n", "x" * 250]), max_size=30))
def test_passages_are_short_and_lose_no_text(parts):
    passages = list(passages_of("".join(parts)))
    assert all(len(passage.encode()) <= 4 * PASSAGE_BYTES for passage in passages)
    remaining = iter("".join(passages))
    assert all(character in remaining for character in "".join("".join(parts).split()))


def test_bm25_by_hand():
    (match,) = Index([("a", "cat cat dog"), ("b", "dog")]).search("Cat", 3)
    assert match.score == pytest.approx(math.log(1 + 1.5 / 1.5) * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2)))


def test_each_claim_gets_a_verdict_a_confidence_and_its_passage():
    reply = "The Harwick tower was built in 1874. 青澜大桥全长2300米。The moon was made of green cheese in the past."
    claims = FactChecker(DOCUMENTS, WordEntailment()).check(reply)
    assert [(claim.verdict, claim.confidence, claim.source) for claim in claims[:2]] == [
        ("supported", 0.875, "tower.md"),
        ("contradicted", 0.875, "桥.txt"),
    ]
    assert "3200" in claims[1].passage
    assert claims[2].verdict == "no evidence"


def test_a_name_from_the_next_sentence_is_no_support_but_a_pronoun_may_need_it():
    checker = FactChecker(
        [("a", "The old stone bridge was built in Porto. Lisbon has trams. They run at night.")], WordEntailment()
    )
    claims = checker.check("The old stone bridge was built in Lisbon. Lisbon trams run at night.")
    assert [claim.verdict for claim in claims] == ["contradicted", "supported"]


def test_a_short_reply_is_read_with_its_question():
    checker = FactChecker(DOCUMENTS, WordEntailment())
    verdicts = [
        checker.check("1874.", question)[0].verdict
        for question in ("When was the Harwick tower built?", "青澜大桥全长多少米？")
    ]
    assert verdicts == ["supported", "contradicted"]


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("When was the Harwick tower built?", "I don't know."),
        ("Was the Harwick tower built in 1921?", "No."),
        ("青澜大桥全长多少米？", "我不知道。"),
        ("青澜大桥全长2300米吗？", "不是。"),
    ],
)
def test_a_reply_that_fills_no_gap_in_its_question_is_not_contradicted(question, reply):
    documents = [*DOCUMENTS, ("signs.txt", "No dogs. 这不是路。")]
    assert [claim.verdict for claim in FactChecker(documents, WordEntailment()).check(reply, question)] == [
        "no evidence"
    ]


def test_a_measure_takes_the_place_of_how_long():
    assert in_context("80 km.", "How long does it last?") == "80 km does it last"
    assert in_context("五年。", "整机保修多久？") == "整机保修五年"


def test_a_tables_column_can_be_named_by_the_flag_that_the_error_gives(tmp_path):
    (table := tmp_path / "parts.csv").write_text("Teil,Angabe\nAkku,It lasts 80 km.\n")
    with pytest.raises(ValueError, match="--fact_check_column COLUMN"):
        read_documents([str(table)])
    assert [text for _, text in read_documents([str(table)], column="Angabe")] == ["It lasts 80 km."]


def test_documents_are_read_from_a_folder_with_their_names(tmp_path):
    for name, text in DOCUMENTS:
        (tmp_path / name).write_text(text, encoding="gbk")
    assert sorted(read_documents([str(tmp_path)], "gbk")) == sorted(DOCUMENTS)


def test_a_bert_reads_pairs_as_its_pipeline_does_and_must_know_entailment(tmp_path, monkeypatch):
    monkeypatch.setattr("inkgpt.recipes.assistant.classifier.pick_dtype", lambda _: torch.float32)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertForSequenceClassification(BertConfig(vocab_size=7, initializer_range=1.0, **shape)).save_pretrained(tmp_path)
    pairs = [{"text": "a b a", "text_pair": "b b"}, {"text": "b", "text_pair": "a"}]
    expected = [row["score"] for row in pipeline("text-classification", str(tmp_path))(pairs)]
    classifier = Classifier(str(tmp_path))
    assert classifier.probabilities(["a b a", "b"], ["b b", "a"]).amax(1).tolist() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="entailment and contradiction"):
        FactChecker(DOCUMENTS, classifier)


@pytest.mark.pretrained
def test_the_default_model_in_both_languages():
    reply = "The Harwick tower dates from 1874. The Harwick tower dates from 1921. 青澜大桥长3200米。青澜大桥长2300米。"
    assert [claim.verdict for claim in FactChecker(DOCUMENTS).check(reply)] == ["supported", "contradicted"] * 2
