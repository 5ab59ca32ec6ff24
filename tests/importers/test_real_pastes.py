"""Commands and files as they come out of logs, diffs, chats and other shells."""

import pytest

from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.model.errors import InputError


def read(text):
    draft = import_text(text, "source", Choices())
    return draft.documents[0]["spec"], "\n".join(draft.notes)


@pytest.mark.parametrize(
    "text",
    [
        "DB_PWD=hunter2 vllm serve a/m",
        "PGPASSWORD=hunter2 vllm serve a/m",
        "MY_CREDENTIALS=hunter2 vllm serve a/m",
        "REDISCLI_AUTH=hunter2 vllm serve a/m",
        "vllm serve a/m --kv-transfer-config.kv_connector_extra_config.password hunter2",
        "vllm serve a/m --kv-transfer-config.extra.token=hunter2",
        "vllm serve a/m --plugin-auth-token hunter2",
        """vllm serve a/m --model-loader-extra-config '{"AWS_SECRET_ACCESS_KEY": "hunter2"}'""",
        """vllm serve a/m --model-loader-extra-config '{"token": "hunter2"}'""",
        "vllm serve a/m --tokenizer 'https://store.example/t?X-Amz-Signature=hunter2'",
    ],
)
def test_a_secret_under_any_usual_name_is_in_neither_documents_nor_notes(text):
    draft = import_text(text, "source", Choices())
    assert "hunter2" not in draft.text() + "".join(draft.notes)
    assert "secret" in "".join(draft.notes)


def test_settings_that_only_sound_like_secrets_are_kept():
    env = "GOOGLE_APPLICATION_CREDENTIALS=/etc/g.json USE_AUTH=0"
    spec, _ = read(env + """ vllm serve a/m --hf-overrides '{"eos_token": "x"}' --ssl-keyfile /k""")
    assert (len(spec["env"]), len(spec["args"])) == (2, 2)


def test_a_command_that_is_not_vllms_is_not_echoed_as_a_files_name(gpufleet):
    status, _, errors = gpufleet("import", "API_KEY=hunter2 python serve.py")
    assert (status, "hunter2" in errors) == (2, False)


def test_a_missing_source_is_one_error_that_names_no_documents(gpufleet):
    status, _, errors = gpufleet("import", "my vllm-recipe.yaml")
    assert (status, "cannot be read" in errors, "documents" in errors) == (2, True, False)


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/m ^\n --max-model-len 10 ^\n --enforce-eager",
        "vllm serve a/m `\n --max-model-len 10 `\n --enforce-eager",
        "- vllm serve a/m --max-model-len 10 --enforce-eager.",
        "1. Start it: vllm serve a/m --enforce-eager --max-model-len 10 and run the client.",
        "+ vllm serve a/m --max-model-len 10 --enforce-eager",
        "+vllm serve a/m \\\n-  --dtype half \\\n+  --max-model-len 10 \\\n   --enforce-eager",
        " vllm serve a/m \\\n-  --dtype half \\\n+  --max-model-len 10 \\\n   --enforce-eager",
        "@@ -1,2 +1 @@\n-export A=1\n-vllm serve a/old\n+vllm serve a/m --max-model-len 10 --enforce-eager",
    ],
)
def test_sentences_diffs_and_other_shells_give_the_command_that_was_meant(text):
    assert read(text)[0] == {"model": "a/m", "args": {"max-model-len": 10, "enforce-eager": True}}


@pytest.mark.parametrize("form", ["vllm serve a/m {}", "bash -c 'vllm serve a/m {}'"])
def test_json_that_a_log_printed_bare_keeps_its_quotes(form):
    spec, _ = read(form.format('--speculative-config {"method": "ngram", "n": 3} --allowed-origins=["*"]'))
    assert spec["args"] == {"speculative-config": {"method": "ngram", "n": 3}, "allowed-origins": '["*"]'}


def test_a_setting_that_was_never_exported_is_named_and_one_that_is_used_is_not():
    spec, notes = read("VLLM_ROCM_USE_AITER=1\nHF_MODEL=a/m\nvllm serve $HF_MODEL -tp 2")
    assert ("env" in spec, "VLLM_ROCM_USE_AITER" in notes, "HF_MODEL" in notes) == (False, True, False)


@pytest.mark.parametrize(
    ("tag", "args"),
    [("v0.10.2", {"compilation-config": {"level": 3}}), ("v0.32.0", {"optimization-level": 3})],
)
def test_dash_o_means_what_it_did_in_the_images_release(tag, args):
    assert read(f"docker run vllm/vllm-openai:{tag} --model a/m -O3")[0]["args"] == args


def test_mad_values_that_a_shell_would_split_become_a_list():
    spec, _ = read(
        "- {benchmark: agentic, model: a/m, tp: 1, extra_args: {--cudagraph-capture-sizes: 1 2 4}}"
    )
    assert spec["args"]["cudagraph-capture-sizes"] == [1, 2, 4]


@pytest.mark.parametrize("commit", ["0123456", "1234e56"])
def test_a_commit_that_looks_like_a_number_keeps_its_spelling(commit):
    assert read(f"model: a/m\nrevision: {commit}\n")[0]["args"] == {"revision": commit}


def test_a_recipes_bare_version_keeps_its_last_zero():
    recipe = "model: {model_id: a/m, min_vllm_version: 0.10}\nvariants: {default: {}}\n"
    draft = import_text(recipe + "compatible_strategies: [single_node_tp]", "source", Choices())
    assert draft.documents[0]["metadata"]["annotations"]["gpufleet/min-vllm-version"] == "0.10"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[Service]\nExecStart=/bin/vllm serve a/m --port 1", "source:2: .*paste the command by itself"),
        ('FROM x\nCMD ["vllm", "serve", "a/m"]', "source:2: .*paste the command by itself"),
        ("services:\n  a: {command: --model a/m}", "Compose.*paste the command by itself"),
        ("apiVersion: gpufleet/v1\nkind: Pool", "gpufleet document already"),
    ],
)
def test_a_command_inside_another_format_gets_advice(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "+ vllm serve a/m \\\n-tp 2 \\\n--enforce-eager",
        "vllm serve a/m -tp 2 --enforce-eager and wait",
        "vllm serve a/m -tp 2 --enforce-eager \\\nvllm bench serve --model a/m --max-concurrency 4",
        "vllm serve a/m -tp 2 --enforce-eager\nvllm serve a/m -tp 0",
    ],
)
def test_what_surrounds_a_command_neither_adds_flags_nor_takes_any(text):
    assert read(text)[0]["args"] == {"tensor-parallel-size": 2, "enforce-eager": True}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("vllm serve a/m -tp 2\n\n  --max-model-len 10", "flags from line 3 on are left out"),
        ("Do `export VLLM_A=1` first.\nvllm serve a/m", "line 1 sets VLLM_A within a sentence"),
        ("HF_HOME=~/hf vllm serve a/m", "HF_HOME starts with ~"),
        ("apptainer exec --nv v.sif vllm serve a/m", "apptainer is left out"),
        ("vllm serve a/m\nvllm serve a/m -tp 0", "left out: source:2: "),
    ],
)
def test_what_is_not_carried_over_has_a_note(text, note):
    assert note in read(text)[1]
