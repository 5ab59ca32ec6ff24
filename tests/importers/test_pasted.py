import json
import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.model.errors import InputError
from tests.importers import samples
from tests.importers.launches import launches, meaning

TOKEN = "hf_AAAAbbbbCCCCddddEEEEffff"


def spec_of(text):
    return import_text(text, "source", Choices()).documents[0]["spec"]


def test_a_page_gives_a_profile_a_deployment_and_one_load_test(imported):
    fleet, notes = imported(samples.PAGE)
    profile, deployment = fleet.profiles["owl"], fleet.deployments["owl"]
    assert (profile.model, profile.env) == ("/models/owl", {"VLLM_ROCM_USE_AITER": "1"})
    assert profile.args == {"tensor-parallel-size": 4, "max-num-seqs": 32, "compilation-config": {"mode": 3}}
    assert [(m.host, m.path, m.read_only) for m in profile.mounts] == [("/srv/models", "/models", True)]
    assert (deployment.port, deployment.container.shm_size, deployment.secrets["HF_TOKEN"].env) == (
        9000,
        "8Gi",
        "HF_TOKEN",
    )
    annotations = fleet.sources["ModelDeployment"]["owl"]["metadata"]["annotations"]
    assert annotations == {"gpufleet/gpu-mask": "HIP_VISIBLE_DEVICES=0,1,2,3"}
    (test,) = fleet.load_tests.values()
    assert (test.input_len, test.levels, test.num_prompts) == (2048, (1, 8), None)
    assert all(part in notes for part in ("pip", "--cap-add", "--profile", "placement.gpus"))


@pytest.mark.parametrize(
    "text",
    [
        "A=1 vllm serve -tp 2 a/m",
        "A=1 vllm serve --model=a/m --tensor-parallel 2",
        "sudo -E env A=1 nohup /opt/venv/bin/vllm serve a/m -tp=2 >log 2>&1 &",
        "cd /srv && A=1 uv run vllm serve a/m -tp 2 2>&1 | tee log",
        "A=1 numactl -N 0 python3 -u -m vllm.entrypoints.openai.api_server --model a/m -tp 2",
        "(venv) me@box:~/w$ A=1 vllm serve a/m -tp 2",
        "root@box:/# export A=1\nroot@box:/# vllm serve a/m -tp 2",
        "Start it with `export A=1` and then `vllm serve a/m -tp 2`.",
        "> ```\n> A=1 vllm serve a/m \\\n>   -tp 2\n> ```",
        "1. Server: A=1 vllm serve a/m -tp 2",
        "- A=1 vllm serve a/m -tp 2",
        "<html><p>Don't.<pre><code>A=&quot;1&quot; <b>vllm</b> serve a/m \\<br> -tp 2</code></pre>",
        "A=\u201c1\u201d vllm\u00a0serve a/m \u2013tensor-parallel-size 2",
        "A=1 vllm serve a/m \\  # the model\n  # --enforce-eager \\\n\n  -tp 2",
        "A=1 vllm serve a/m `# the model` \\\n -tp 2 \\\n\nThat's all.",
        "A=1 vllm serve a/m\n  -tp 2",
        "vllm serve is slow\nTP=8 isn't faster.\ntime isn't short\nA=1 vllm serve a/m -tp 2\nIt's done.",
        "docker run -itd -eA=1 --entrypoint vllm img serve a/m -tp 2",
        "podman run --env=A=1 --entrypoint '' img bash -lc 'pip install x && vllm serve a/m -tp 2'",
        "docker run $MORE -e A=1 $IMAGE --model a/m -tp 2",
        "export B=2\ndocker run -e A=1 vllm/vllm-openai a/m -tp 2",
        "docker run -it -e A=1 rocm/vllm:1 /bin/bash\nThen:\nvllm serve a/m -tp 2",
        "docker exec -e A=1 box vllm serve a/m -tp 2",
        "cat > c.yaml <<EOF\nmodel: a/m\ntensor-parallel-size: 4\nEOF\nA=1 vllm serve --config c.yaml -tp 2",
        "```yaml\nmodel: a/m\ntensor-parallel-size: 2\n```\n\n```sh\nA=1 vllm serve --config c.yaml\n```",
        "bash -c \"A=1 vllm serve a/m -tp 2 --x '$UNSET'\"",
        "```\nA=1 vllm serve a/m -tp 2  ```",
        "vllm serve a/m --nnodes 2\nA=1 vllm serve a/m -tp 2\nvllm serve ... --more\nvllm serve a/m --x '",
        "run() {\n  A=1 vllm serve a/m -tp 2 $EXTRA\n}\nrun",
        "A=1 B=$(date) vllm serve a/m -tp 2 --max-model-len <your length> --seed $SEED",
    ],
)
def test_the_same_server_is_found_however_it_was_pasted(text):
    spec = spec_of(text)
    assert (spec["model"], spec["args"], spec["env"]) == ("a/m", {"tensor-parallel-size": 2}, {"A": 1})


@pytest.mark.parametrize(
    "script",
    [
        """T_X='a "b"' vllm serve a/m --x "it's \\"q\\" \\$HOME \\n" --y a\\ b'c'"d" --z $'t\\tu' --m -1""",
        """N=3; vllm serve a/m --j "{\\"n\\": $N, \\"m\\": \\"${M:-x y}\\"}" --k " $N $N" --e ''""",
        'F="--a 1   --b"; G=(--c "d e"); G+=(--f); H=(); vllm serve a/m $F "${G[@]}" "${H[@]}" ${U:+--u}',
        'M=a/m; : "${N:=2}"; vllm serve "$M" --name ${M##*/} --m $(( (N + 1) * $N )) > /dev/null --last 1',
        'E=8\nif [ "$E" -lt 2 ]; then\n A=x\nelif [[ -z "$U" ]]; then\n A=y\nelse\n A=z\nfi\n'
        "vllm serve a/m --a $A",
        '[ "$U" = 1 ] && export T_A=1 || export T_B=2\nT_C=3; T_D=4; export T_D T_E=5; unset T_E\n'
        "vllm serve a/m",
        'set -a; T_A=1; set +a; T_B=2; T_A+=0\nvllm serve a/m --j \'{\n  "a": "<think>"\n}\'',
    ],
)
def test_words_and_variables_are_those_that_bash_gives(imported, tmp_path, script):
    recorder = f'vllm() {{ printf "%s\\0" "$@" > {tmp_path}/argv; env -0 > {tmp_path}/env; }}\n'
    subprocess.run(["bash", "-c", recorder + script], env={"PATH": os.environ["PATH"]}, check=True)
    argv, env = ((tmp_path / name).read_text().split("\0")[:-1] for name in ("argv", "env"))
    (launch,) = launches(imported(script)[0].profiles, "mi300x").values()
    assert meaning(launch["argv"]) == meaning(["vllm", *argv])
    assert launch["env"] == dict(each.split("=", 1) for each in env if each.startswith("T_"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("ab \"'$\\(){}[]<>;&|*#!~=%`:,é", max_size=12).map("v{}".format))
def test_a_quoted_value_stays_the_same_text(value):
    spec = spec_of(f"A={shlex.quote(value)} vllm serve a/m --x {shlex.quote(value)}")
    assert (spec["env"], spec["args"]) == ({"A": value}, {"x": value})


def test_nothing_is_run(imported, tmp_path):
    mark = tmp_path / "mark"
    fleet, notes = imported(f"A=$(touch {mark}) vllm serve a/m --x `touch {mark}` > {mark}; touch {mark}")
    assert (mark.exists(), fleet.profiles["m"].args, fleet.profiles["m"].env) == (False, {}, {})
    assert all(part in notes for part in ("--x is left out", "A is left out"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"HUGGING_FACE_HUB_TOKEN={TOKEN} vllm serve a/m", ["HF_TOKEN"]),
        (f"vllm serve a/m --hf-token {TOKEN} --api_key=swordfish", ["VLLM_API_KEY", "HF_TOKEN"]),
        (f"huggingface-cli login --token {TOKEN}\nvllm serve a/m", ["HF_TOKEN"]),
        ("export HF_TOKEN=<your token>\nvllm serve a/m --api-key $UNSET", ["VLLM_API_KEY", "HF_TOKEN"]),
        ("export K=swordfish\nvllm serve a/m --api-key $K --x a=$K", ["VLLM_API_KEY"]),
        (f"MINE={TOKEN} HTTPS_PROXY=http://me:swordfish@proxy vllm serve a/m", ["MINE", "HTTPS_PROXY"]),
        ("docker run -e AWS_SECRET_ACCESS_KEY=swordfish vllm/vllm-openai a/m", ["AWS_SECRET_ACCESS_KEY"]),
        ("""vllm serve a/m --port 1 --kv-transfer-config '{"redis_password": "swordfish"}'""", []),
        ("vllm serve a/m --port 1\nvllm bench serve --header 'Authorization=Bearer swordfish'", []),
        ("TOKENIZERS_PARALLELISM=false VLLM_MAX_PER_TOKEN=1 vllm serve a/m --port 1", []),
    ],
)
def test_a_secret_becomes_a_reference_and_its_value_is_nowhere(gpufleet, imported, text, names):
    status, documents, said = gpufleet("import", text)
    assert (status, TOKEN in documents + said, "swordfish" in documents + said) == (0, False, False)
    assert list(imported(text)[0].deployments["m"].secrets) == names


def test_each_different_server_of_a_page_gets_a_profile(imported):
    fleet, _ = imported("Before:\nvllm serve a/m\nAfter:\nexport A=1\nvllm serve a/m\nAgain:\nvllm serve a/m")
    assert {name: each.env for name, each in fleet.profiles.items()} == {"m": {}, "m-2": {"A": "1"}}


def test_a_benchmark_keeps_vllms_defaults_where_a_load_tests_differ():
    flags = "--backend openai-chat --max-concurrency 4 --request-rate inf --goodput ttft:50 --top-p 0.9"
    assert json.loads(json.dumps(spec_of(f"python benchmarks/benchmark_serving.py {flags}"))) == {
        "backend": "openai-chat",
        "concurrency": 4,
        "numPrompts": 1000,
        "goodput": {"ttftMs": 50},
        "extraBody": {"top_p": 0.9},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nvllm serve $MODEL -tp 2", "source:2: .*give it with --model"),
        ("vllm serve <model> -tp 2", "give it with --model"),
        ("vllm serve ./owl", "relative path"),
        ("vllm serve a/m --x '{\n```\nmore", "source:1: .*is a quote left open"),
        ("vllm serve a/m --nnodes 2", "multi-node"),
        ("vllm serve a/m --omni", "vLLM-Omni"),
        ("vllm serve a/m -tp two", "tensor-parallel-size: must be a whole number"),
        ("vllm serve a/m --port 99999", "--port must be"),
        ("vllm bench serve --num-prompts many", "--num-prompts"),
        ("vllm serve crashes.\nWhy does vllm serve do that?", "found no `vllm serve` command"),
    ],
)
def test_a_command_that_cannot_be_carried_over_is_refused(imported, text, message):
    with pytest.raises(InputError, match=message):
        imported(text)


def test_the_model_option_stands_in_for_a_placeholder(imported):
    assert imported("vllm serve $MODEL -tp 2", model="a/m")[0].profiles["m"].args == {
        "tensor-parallel-size": 2
    }
