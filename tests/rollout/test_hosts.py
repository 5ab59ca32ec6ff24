import copy
import itertools

import pytest

from gpufleet.model.errors import FleetError, InputError
from tests.documents import deployment, pool, profile
from tests.rollout.simulation import Quiet, Rack

FRONTEND = {"hosts": ["lb"], "port": 80}
TWO_GPUS = ("mi300x", 2)


def fleet(version, env=None, tp=1, model="org/model", **spec):
    return (
        profile(model=model, env={"V": version, **(env or {})}, args={"tp": tp}),
        pool(ssh={"inventory": "hosts.ini"}),
        deployment(**{"replicas": 4, "frontend": FRONTEND, **spec}),
    )


def without_frontend(documents):
    del documents[2]["spec"]["frontend"]
    return documents


def all_at(version, count=4):
    return [(f"chat-{n}", version) for n in range(count)]


def verdicts(rack):
    return [each["verdict"] for each in rack.stored()["history"]]


def acts(rack):
    return [line for line in rack.log if line not in ("prepare", "wait")]


@pytest.fixture
def rack(tmp_path, monkeypatch):
    """Four replicas at revision A take every GPU."""
    rack = Rack(tmp_path, monkeypatch, n1=TWO_GPUS, n2=TWO_GPUS)
    rack.apply(fleet("A"))
    assert acts(rack)[:2] == ["start chat-0", "judge chat-0"]
    rack.fewest_routed = 4
    return rack


def test_on_a_spare_gpu_a_rejected_canary_touches_no_replica(rack):
    rack.apply(fleet("A", replicas=3))
    outcome = rack.apply(fleet("B", {"WRONG": 1}, replicas=3))
    assert acts(rack) == ["start chat-canary", "judge chat-canary against chat-1", "stop chat-canary"]
    assert outcome.failures[0].message == "the answers gate failed on mi300x: sense"
    assert (rack.running(), verdicts(rack)) == (all_at("A", 3), ["good", "failed"])


def test_with_no_spare_gpu_the_old_replica_is_measured_and_then_replaced(rack):
    assert "against chat-0; stops chat-0 for it" in rack.propose(fleet("B")).plan.steps[0].detail
    rack.apply(fleet("B"))
    assert acts(rack)[:5] == ["measure chat-0", "stop chat-0", "start chat-0", "judge chat-0", "stop chat-1"]
    assert (rack.running(), rack.fewest_routed, len(rack.routed())) == (all_at("B"), 3, 4)


def test_with_no_frontend_the_canary_is_never_at_a_replicas_address(rack):
    rack.fewest_routed = None
    outcome = rack.apply(without_frontend(fleet("B", {"UNSURE": 1})))
    assert acts(rack)[2:] == [
        "start chat-canary",
        "judge chat-canary",
        "stop chat-0",
        "stop chat-canary",
        "start chat-0",
    ]
    assert (rack.running(), outcome.failures, list(outcome.restored)) == (all_at("A"), (), ["chat"])
    assert "gates.accept: r1-" in outcome.decisions[0]


def test_a_canary_that_has_passed_covers_for_a_single_replica(rack):
    rack.apply(fleet("A", replicas=1))
    rack.fewest_routed = 1
    assert rack.propose(fleet("B", replicas=1)).plan.warnings == ()
    rack.apply(fleet("B", replicas=1))
    assert (rack.fewest_routed, rack.running(), list(rack.routed())) == (1, all_at("B", 1), ["chat-0"])


def test_rollback_never_returns_to_what_it_fled_or_to_what_was_rejected(rack):
    for documents in (fleet("B"), fleet("C"), bad := fleet("D", {"WRONG": 1})):
        rack.apply(documents)
    with pytest.raises(InputError, match="was never good"):
        rack.propose(bad, rollback=rack.stored()["history"][-1]["revision"])
    for version in "BA":
        rack.apply(bad, rollback="")
        assert rack.running() == all_at(version)
    with pytest.raises(InputError, match="no earlier good revision"):
        rack.propose(bad, rollback="")


def test_a_rollback_from_an_old_checkout_holds_against_the_controllers_documents(rack):
    rack.apply(fleet("B"), unattended=True)
    rack.apply(fleet("A"), rollback="")
    assert (rack.apply(fleet("B"), unattended=True), rack.running()) == (None, all_at("A"))


def test_the_plan_states_an_outage(rack):
    rack.apply(fleet("A", replicas=1, placement={"hosts": ["n1"]}, tp=2))
    warnings = rack.propose(fleet("B", replicas=1, placement={"hosts": ["n1"]}, tp=2)).plan.warnings
    assert "chat serves nothing while a canary is tried: there is no spare GPU" in warnings


def test_a_start_that_fails_late_takes_the_whole_rollout_back(rack):
    outcome = rack.apply(fleet("B", {"DIES_ON": "chat-2"}))
    assert (outcome.failures[0].subject, "stop chat-3" in rack.log) == ("chat-2 on n1", False)
    assert (rack.running(), rack.fewest_routed, verdicts(rack)) == (all_at("A"), 3, ["good", "failed"])


def test_a_rejected_change_of_size_goes_back_to_the_old_count(rack):
    rack.apply(fleet("B", {"DIES_ON": "chat-1"}, tp=2, replicas=2))
    assert rack.running() == all_at("A")


def test_weights_are_fetched_everywhere_before_anything_stops(rack):
    rack.apply(fleet("B", model="org/other"))
    assert acts(rack)[:3] == ["fetch weights", "fetch weights", "stop chat-0"]


def test_budgets_and_the_limit_on_starts_hold(rack):
    rollout = {"maxUnavailable": "75%", "maxStartingPerHost": 1, "gates": {"answers": False}}
    rack.apply(fleet("B", rollout=rollout))
    starts = [line for line in rack.log if line.startswith(("start", "wait"))]
    assert starts[:6] == ["start chat-0", "start chat-1", "wait", "wait", "start chat-2", "wait"]
    assert rack.fewest_routed == 1


def test_each_gpu_type_gets_its_own_canary_and_one_failure_rejects_the_revision(tmp_path, monkeypatch):
    rack = Rack(tmp_path, monkeypatch, n1=TWO_GPUS, n2=("mi355x", 2))
    rack.apply(fleet("A"))
    rack.fewest_routed, documents = 4, fleet("B")
    documents[0]["spec"]["overrides"] = [{"when": {"gpu": "mi355x"}, "env": {"WRONG": 1}}]
    outcome = rack.apply(documents)
    assert [(each.hardware, each.verdict) for each in outcome.gates] == [
        ("mi300x", "pass"),
        ("mi355x", "fail"),
    ]
    assert (rack.running(), rack.fewest_routed) == (all_at("A"), 3)

    rack.away = {"n2"}
    rack.apply(documents)
    rack.away = set()
    assert rack.apply(documents).gates[0].verdict == "fail"
    assert not any("WRONG" in each["spec"]["env"] for each in rack.hosts["n2"].replicas.values())


def test_a_first_deployment_that_fails_its_gates_serves_nothing(tmp_path, monkeypatch):
    rack = Rack(tmp_path, monkeypatch, n1=TWO_GPUS, n2=TWO_GPUS)
    assert rack.apply(fleet("A", {"WRONG": 1})).failures
    assert rack.running() == [("chat-0", "down")]
    assert rack.apply(fleet("A", {"WRONG": 1}), unattended=True) is None
    rack.apply(fleet("B"))
    assert rack.running() == all_at("B")


def test_a_controller_retries_a_rejected_revision_only_once_the_documents_change(rack):
    bad = {"WRONG": 1}
    rack.apply(fleet("B", bad), unattended=True)
    plan = rack.propose(fleet("B", bad), unattended=True).plan
    assert (plan.steps, "not tried again" in plan.warnings[0]) == ((), True)
    rack.apply(fleet("B", bad, replicas=2), unattended=True)
    assert (rack.running(), verdicts(rack)) == (all_at("A", 2), ["good", "failed"])
    assert rack.apply(fleet("B", bad, replicas=2)).gates
    assert rack.apply(
        fleet("B", bad, rollout={"gates": {"answers": {"tolerance": 1}}}), unattended=True
    ).gates


def test_a_waiver_lets_one_revision_through_on_the_record(rack):
    rack.apply(without_frontend(fleet("B", {"WRONG": 1})))
    accept = {"gates": {"accept": rack.stored()["history"][-1]["revision"]}}
    assert not rack.apply(without_frontend(fleet("B", {"WRONG": 1}, rollout=accept))).gates
    assert rack.apply(without_frontend(fleet("C", {"WRONG": 1}, rollout=accept))).failures
    rack.apply(without_frontend(fleet("C", {"WRONG": 1})), skip_gates=True)
    assert rack.running() == all_at("C")
    assert [each["waived"] for each in rack.stored()["history"]] == [
        None,
        None,
        "gates.accept",
        None,
        "--skip-gates",
    ]


def test_revisions_a_b_a_are_each_gated(rack):
    assert all(rack.apply(fleet(version)).gates for version in "BA")
    first, _, third = rack.stored()["history"]
    assert (rack.running(), first["revision"], verdicts(rack)) == (
        all_at("A"),
        third["revision"],
        ["good"] * 3,
    )


def test_rollback_skips_the_gates_and_pins_until_resume_or_a_new_revision(rack):
    with pytest.raises(InputError, match="no earlier good revision"):
        rack.propose(fleet("A"), rollback="")
    for version in "BC":
        rack.apply(fleet(version))
    assert (rack.apply(fleet("C"), rollback="").gates, rack.running()) == ((), all_at("B"))
    assert rack.apply(fleet("C")) is None
    rack.apply(fleet("C", replicas=3), unattended=True)
    assert rack.running() == all_at("B", 3)
    rack.apply(fleet("C"), rollback="")
    assert rack.running() == all_at("A")
    assert (rack.apply(fleet("C"), resume=True).gates != (), rack.running()) == (True, all_at("C"))
    rack.apply(fleet("C"), rollback=rack.stored()["history"][0]["revision"])
    rack.apply(fleet("D"), unattended=True)
    assert (rack.running(), rack.stored()["pinned"]) == (all_at("D"), None)


@pytest.mark.parametrize("unattended", [True, False])
def test_a_rollback_preempts_a_controller_and_nobody_else(rack, unattended):
    rack.apply(fleet("B"))
    refusals = []

    class Interrupter(Quiet):
        def event(self, text):
            if "gate passed" in text:
                try:
                    rack.apply(fleet("C"), rollback="")
                except FleetError as error:
                    refusals.append(str(error))

    outcome = rack.propose(fleet("C"), unattended=unattended).carry_out(Interrupter())
    if unattended:
        assert (rack.running(), "lost the pool's lock" in outcome.failures[0].message) == (all_at("B"), True)
        assert rack.apply(fleet("C"), unattended=True) is None
    else:
        assert (rack.running(), "the pool is locked by" in refusals[0]) == (all_at("C"), True)


def test_a_controller_restarts_only_what_it_chose_and_can_take_gpus_out(rack, monkeypatch):
    rack.apply(without_frontend(fleet("A", replicas=3)))
    documents = without_frontend(fleet("A", replicas=3))
    for name in ("chat-0", "chat-2"):
        rack.hosts["n1"].replicas[name]["state"] = "hung"
    rack.apply(documents, restartable=frozenset({"chat-2"}))
    assert acts(rack) == ["stop chat-2", "start chat-2"]
    assert (
        "a reset would stop chat-0, chat-2" in rack.propose(documents, quarantine={"chat-0"}).plan.warnings[0]
    )
    rack.apply(documents, quarantine=frozenset({"chat-0"}))
    assert "chat-0" in rack.hosts["n2"].replicas
    assert "no room" in rack.propose(without_frontend(fleet("A"))).plan.warnings[-1]
    rack.apply(without_frontend(fleet("A")), undrain="n1")
    assert rack.running() == all_at("A")


def test_a_repair_does_not_wait_for_a_host_that_is_known_to_be_away(rack):
    documents = without_frontend(fleet("A"))
    rack.apply(documents)
    rack.hosts["n1"].replicas["chat-0"]["state"] = "hung"
    rack.hosts["n2"].facts = None  # which any look at it would stumble over
    assert not rack.apply(documents, away={"n2": "no answer"}).failures
    assert (acts(rack), rack.running()) == (["stop chat-0", "start chat-0"], all_at("A"))


def test_drain_scale_and_destroy_keep_the_frontend_true(rack):
    rack.apply(fleet("A", replicas=2))
    rack.fewest_routed = 2
    rack.apply(fleet("A", replicas=2), drain="n1")
    assert (rack.fewest_routed, rack.hosts["n1"].replicas) == (2, {})
    rack.hosts["lb"].frontends["chat"]["intact"] = False
    assert [step.action for step in rack.propose(fleet("A", replicas=2)).plan.steps] == ["route"]
    rack.apply(fleet("A"), deployments=(), destroy=frozenset({"chat"}))
    assert not any(
        host.replicas or host.frontends or host.record or host.lock for host in rack.hosts.values()
    )


CHANGES = {
    "good": (fleet("B"), "B", 4),
    "good, on a spare GPU": (fleet("B", replicas=3), "B", 3),
    "good, with no frontend": (without_frontend(fleet("B")), "B", 4),
    "good and larger": (fleet("B", tp=2, replicas=2), "B", 2),
    "wrong": (fleet("B", {"WRONG": 1}), "A", 4),
    "dies late": (fleet("B", {"DIES_ON": "chat-2"}), "A", 4),
}


@pytest.mark.parametrize("next_run", ["the same", "the old documents"])
@pytest.mark.parametrize("change", CHANGES)
def test_after_a_kill_at_any_write_the_next_run_converges(rack, change, next_run):
    documents, version, count = CHANGES[change]
    rack.apply(fleet("A", replicas=3 if "spare" in change else 4))
    then, ends_at = (
        (documents, all_at(version, count)) if next_run == "the same" else (fleet("A"), all_at("A"))
    )
    before = copy.deepcopy(rack.hosts)
    for writes in itertools.count():
        rack.hosts = copy.deepcopy(before)
        if not rack.is_killed(writes, documents):
            break
        rack.apply(then, unattended=True)
        assert rack.running() == ends_at, writes
        assert len(rack.routed()) == len(ends_at) * ("frontend" in then[2]["spec"])
        assert rack.apply(then, unattended=True) is None
    assert writes > 5
