import math
import random

import jax
import numpy as np
import optax
import pytest

from grpo_jax.memory.store import Store
from grpo_jax.methods.memento import QTrainee, bank, is_held_out
from grpo_jax.methods.memento.agent import CaseTrajectory
from grpo_jax.methods.memento.bank import Retriever
from grpo_jax.methods.memento.prompts import Case, Subtask
from grpo_jax.methods.memento.q_function import (
    CandidateFeatures,
    QFunction,
    QNetwork,
    Replay,
    soft_q_target,
)
from grpo_jax.types import Entry, InputError, Options
from tests.methods.checks import settings_of

VERBS = ("cancel", "track")
GREEDY = Options(temperature=0.0)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path, "hashing")
    yield store
    store.close()


def case(question, step="look", succeeded=True, answer="done"):
    return Case(question, ((Subtask(step, "ok"),),), answer, succeeded)


def test_the_soft_q_target_matches_a_worked_example():
    # 1 + 0.9 * 0.5 * ln(e^(0.2 / 0.5) + e^(0.8 / 0.5)) = 1 + 0.45 * ln(1.49182 + 4.95303)
    next_q = np.array([[0.2, 0.8, 99.0], [5.0, 5.0, 5.0]])
    present = np.array([[True, True, False], [False] * 3])
    targets = soft_q_target(np.array([1.0, 0.25]), next_q, present, gamma=0.9, alpha=0.5)
    np.testing.assert_allclose(targets, [1.838477, 0.25], rtol=1e-6)
    nearly_hard = soft_q_target(1.0, next_q[0], present[0], gamma=0.9, alpha=1e-4)
    assert nearly_hard == pytest.approx(1 + 0.9 * 0.8)


def test_soft_q_bootstraps_from_the_next_task():
    similarity, yes = np.array([[0.1, 0.1], [0.2, 0.8]], np.float32), np.ones((2, 2), bool)
    choices = CandidateFeatures(np.ones((2, 3)), np.ones((2, 2, 3)), similarity, yes, yes, yes)
    untrained = jax.jit(QNetwork().init)(jax.random.key(0), choices)  # Its Q is the similarity.
    replay = Replay(choices, np.array([1.0, 0.0]), np.zeros(2, bool))
    targets, known = jax.jit(QFunction("soft_q", alpha=0.5, gamma=0.9).targets)(untrained, replay)
    assert targets[0] == pytest.approx(1.838477) and known.tolist() == [True, False]


@pytest.mark.parametrize("objective", ["cross_entropy", "soft_q"])
@pytest.mark.slow
def test_learned_retrieval_overtakes_cosine_where_the_nearest_case_misleads(store, objective):
    """Each customer's one case has the other verb. Only a case with the right verb helps."""
    rng = random.Random(0)
    questions = []
    for number in range(260):
        name = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=24))
        asked, stored = VERBS[number % 2], VERBS[1 - number % 2]
        bank.add(store, case(f"{stored} for {name}", step=stored))
        questions.append(f"{asked} for {name}")
    rng.shuffle(questions)
    seen, unseen = questions[:200], questions[200:]
    settings = settings_of("memento", objective=objective, alpha=0.1, cases=1, replay=200)
    retriever = Retriever(store.embedder, settings)
    trainee = QTrainee(retriever, optax.adamw(3e-3, weight_decay=0.1), updates=30)

    def attempt(question, options):
        (shown,), choice = retriever.retrieve(store, question, options)
        rewards = {"success": float(shown.steps[0] == question.split()[0])}
        return CaseTrajectory((), rewards=rewards, case=case(question), choice=choice)

    def success():
        return np.mean([attempt(question, GREEDY).rewards["success"] for question in unseen])

    state = trainee.init(trainee.untrained())
    trainee.act_with(state.trainable)
    untrained = success()
    for start in range(0, len(seen), 20):
        batch = [attempt(seen[i], Options(seed=i)) for i in range(start, start + 20)]
        state, _ = trainee.learn(state, batch)
        trainee.act_with(state.trainable)
    learned = success()
    settings.retrieval = "cosine"
    assert success() == untrained <= 0.1 and learned >= 0.8


@pytest.mark.slow
def test_from_noisy_episodes_q_learns_to_prefer_successes_and_nothing_by_heart(store):
    """An episode succeeds by luck, more often after a success was shown. Most cases failed."""
    rng = random.Random(0)

    def question():
        return " ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(5))

    for number in range(60):
        bank.add(store, case(question(), succeeded=number % 5 == 0))
    retriever = Retriever(store.embedder, settings_of("memento", cases=1, replay=256))
    trainee = QTrainee(retriever, optax.adamw(3e-3), updates=30)
    state, unseen = trainee.init(trainee.untrained()), [question() for _ in range(40)]

    def successes_shown():
        trainee.act_with(state.trainable)
        return np.mean([retriever.retrieve(store, q, GREEDY)[0][0].succeeded for q in unseen])

    def attempt(asked, seed):
        (shown,), choice = retriever.retrieve(store, asked, Options(seed=seed))
        rewards = {"success": float(rng.random() < (0.35 if shown.succeeded else 0.15))}
        return CaseTrajectory((), rewards=rewards, case=case(asked), choice=choice)

    assert successes_shown() < 0.4
    state, metrics = trainee.learn(state, [attempt(question(), seed) for seed in range(256)])
    assert successes_shown() > 0.9 and metrics["q/success_weight"] > 0
    assert not metrics["q/improved"]


def test_held_out_questions_give_the_mlp_no_gradient_and_veto_its_update(store):
    bank.add(store, case("stored"))
    settings = settings_of("memento", cases=1, candidates=1, retrieval="cosine", replay=80)
    retriever = Retriever(store.embedder, settings)
    trainee = QTrainee(retriever, optax.adam(0.01), updates=10)
    questions = [f"{verb} {n}" for n in range(40) for verb in VERBS]
    assert all(is_held_out(f" {q.upper()}") == is_held_out(q) for q in questions)

    def is_updated(solved_in_training, solved_if_held_out):
        attempts = []
        for q in questions:
            verb = solved_if_held_out if is_held_out(q) else solved_in_training
            rewards = {"success": float(q.startswith(verb))} if verb else {}
            choice = retriever.retrieve(store, q, GREEDY)[1]
            attempts.append(CaseTrajectory((), rewards=rewards, case=case(q), choice=choice))
        before = trainee.untrained()
        state, metrics = trainee.learn(trainee.init(before), attempts)
        assert all(map(math.isfinite, metrics.values()))
        first_layers = (x["params"]["Dense_0"]["kernel"] for x in (before, state.trainable))
        return not np.array_equal(*first_layers)

    assert is_updated("cancel", "cancel")
    assert not is_updated("cancel", "track")
    assert not is_updated(None, "cancel")
    assert not is_updated("cancel", None)


def test_failures_do_not_crowd_successes_out_of_the_candidates(store):
    for number in range(8):
        bank.add(store, case(f"Who owns ticket {number}?", succeeded=False))
        bank.add(store, case(f"Far away {number}"))
    found = bank.nearest(store, "Who owns ticket 9?", 4, True)
    assert [candidate.case.succeeded for candidate in found] == [False, False, True, True]


@pytest.mark.parametrize("mask_names, nearest", [(False, "Where"), (True, "Are")])
def test_without_names_the_nearest_question_has_the_same_form(store, mask_names, nearest):
    asked = "Are Ulrich Walter and Luca Parmitano both pilots?"
    for question in (asked, "Where did Ulrich Walter meet Luca Parmitano?", "Are A and B both?"):
        bank.add(store, case(question), mask_names=mask_names)
    first, _ = bank.nearest(store, asked, 3, True, mask_names)
    assert first.case.question.startswith(nearest)


def test_a_case_is_shown_without_the_steps_that_brought_nothing_new():
    page = "Emma is a novel by Jane Austen, who was born in Steventon."
    done = [("find Emma", page), ("find Austen", page), ("tag a", "ok"), ("tag b", "ok")]
    plans = tuple((Subtask(*subtask),) for subtask in [*done, done[-1]])
    shown = bank.shortened(Case("Where?", plans), 16)
    assert shown.steps == ["find Emma", "tag a", "tag b"] and len(shown.plans) == 3
    assert shown.plans[0][0].result == "Emma is a novel..."


def test_a_task_never_retrieves_its_own_attempts(store):
    for answer in range(12):
        bank.add(store, case("Who owns  ticket 1?", answer=str(answer)))
    bank.add(store, case("Who owns ticket 12?", succeeded=False))
    bank.add(store, case("Who owns ticket 12?"))
    bank.add(store, case("Who owns ticket 345?", succeeded=False))
    bank.add(store, case("Unrelated"))

    def found(with_failures):
        nearest = bank.nearest(store.fork(), "who owns ticket 1?", 2, with_failures)
        return [(candidate.case.question, candidate.case.succeeded) for candidate in nearest]

    assert found(True) == [("Who owns ticket 12?", True), ("Who owns ticket 345?", False)]
    assert found(False) == [("Who owns ticket 12?", True), ("Unrelated", True)]


def test_one_case_is_decoded_for_each_question(store, monkeypatch):
    for answer in range(12):
        bank.add(store, case("Who owns A?", answer=str(answer)), mask_names=True)
        bank.add(store, case("Who owns B?", answer=str(answer)), mask_names=True)
    decoded, read = [], bank._read
    monkeypatch.setattr(bank, "_read", lambda entry: decoded.append(entry) or read(entry))
    (found,) = bank.nearest(store, "Who owns A?", 2, False, mask_names=True)
    assert found.case.question == "Who owns B?" and len(decoded) == 1


@pytest.mark.parametrize("payload, problem", [({"format_version": 2}, "newer"), ({}, "damaged")])
def test_a_case_that_cannot_be_read_is_named(store, payload, problem):
    store.add(Entry(bank.PARTITION, "case", "old", payload, 1.0, "abc"))
    with pytest.raises(InputError, match=f"abc is .*{problem}"):
        bank.nearest(store, "new", 1, False)
