"""What `make cluster` shows. Each function takes an empty `Release`."""

import base64
import secrets
from contextlib import contextmanager

from release import TIMEOUT_SECONDS
from shell import ROOT, log, wait_for

from voxmesh.core.settings import STAGES

TEXT_QUESTION = {"type": "text", "text": "What is the capital of France?"}


def check_this_tree(release, image, flags):
    release.deploy("install", image, "--wait", *flags)
    check_pods(release)
    check_helm_test(release)
    client = release.start_client(image)
    assert client("status")["http_status"] == 401
    key = release.kubectl("get", "secret", "voxmesh-secrets", "--output=jsonpath={.data.api-key}")
    client("use_key", base64.b64decode(key).decode())
    check_spoken_question(client)
    check_talker_changes(release, client)
    check_upgrade(release, client, image, flags)


def check_pods(release):
    for name, pod in release.pods().items():
        [container] = pod["spec"]["containers"]
        assert all("grpc" in container[probe] for probe in ("startupProbe", "readinessProbe", "livenessProbe"))
        folders = " ".join(mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly"))
        script = f"for folder in {folders}; do rm $(mktemp -p $folder) || exit; done; touch /var/tmp/file 2>&1; id -u"
        output = release.kubectl("exec", name, "--", "sh", "-c", script)
        assert "Read-only file system" in output and output.split()[-1] == "10001", output
        log(f"ok: {name} passes its gRPC probes, has a read-only root, and can write to {folders}")


def check_helm_test(release):
    logs = release.helm("test", "voxmesh", "--logs")
    assert "heard: please tell me the capital of france" in logs.lower(), logs
    log("ok: helm test")


def check_spoken_question(client):
    audio = {"data": base64.b64encode((ROOT / "examples/question.wav").read_bytes()).decode(), "format": "wav"}
    client("begin_reply", {"type": "input_audio", "input_audio": audio})
    reply = client("end_reply")
    assert "Paris" in reply["text"] and reply["num_samples"] > 12000 and reply["peak"] > 3000, reply
    log(f"ok: a spoken question is answered with {reply['text']!r}")


def check_talker_changes(release, client):
    def talkers_in_use():
        return sum(entry["stage"] == "talker" and entry["serving"] for entry in client("status")["stages"])

    def scale_to(num_replicas):
        release.kubectl("scale", "deployment/voxmesh-talker", f"--replicas={num_replicas}")
        release.wait_for_rollout("talker")
        wait_for(
            "the talkers", lambda: len(release.pods("talker")) == talkers_in_use() == num_replicas, TIMEOUT_SECONDS
        )

    expected = undisturbed_speech(client)
    with nothing_lost("the only talker pod is deleted", release, client, expected):
        [name] = release.pods("talker")
        release.kubectl("delete", "pod", name)
        release.wait_for_rollout("talker")
    with nothing_lost("the talker is scaled up, and down again", release, client, expected):
        [name] = release.pods("talker")
        scale_to(2)
        # The scale-down then takes the pod that holds the open speech.
        release.kubectl("annotate", "pod", name, "controller.kubernetes.io/pod-deletion-cost=-1")
        scale_to(1)
        assert name not in release.pods()


def check_upgrade(release, client, image, flags):
    def turn_model():
        return client("status")["turn_model"]

    client("open_call")
    wait_for("the turn model", lambda: turn_model()["state"] != "loading", TIMEOUT_SECONDS)
    assert turn_model()["state"] == "ready", turn_model()
    log("ok: the gateway has downloaded and loaded its turn model")
    first_turn = client("take_turn", "Hello.")
    client("begin_reply", TEXT_QUESTION)
    expected_reply = client("end_reply")

    old_pods, [old_gateway] = set(release.pods()), release.pods("gateway")
    with nothing_lost("helm upgrade replaces every pod", release, client, undisturbed_speech(client)):
        client("begin_reply", TEXT_QUESTION)
        release.deploy("upgrade", image, "--wait", "--set=defaults.podAnnotations.round=second", *flags)
        release.wait_until_gone(old_pods - {old_gateway})
        assert client("end_reply") == expected_reply
    assert "deletionTimestamp" in release.pods()[old_gateway]["metadata"]
    second_turn = client("take_turn", "Hello.")
    assert second_turn["input_tokens"] > first_turn["input_tokens"] and second_turn["num_samples"], second_turn
    client("close_call")
    release.wait_until_gone({old_gateway})
    log("ok: an open call went on with its history on the new stages, and its gateway ended after it")


def check_last_release(release, old_image, image):
    """Follows CHANGELOG.md and docs/kubernetes.md. It starts three sets of pods, so it leaves the slow stages out."""
    flags = ["--set=only={speech}"]
    release.deploy("install", old_image, "--wait", *flags)
    client = release.start_client(image)
    assert client("status")["http_status"] == 200
    old_speech, old_pods = client("say", "Hello."), release.pods().keys()

    key = secrets.token_hex()
    release.kubectl("create", "secret", "generic", "callers", f"--from-literal=api-key={key}")
    client("use_key", key)
    flags.append("--set=apiKey.existingSecret=callers")
    with no_request_fails("an upgrade that cannot be scheduled is undone with helm rollback", release, client):
        release.deploy("upgrade", image, *flags, "--set=defaults.nodeSelector.pool=missing")
        wait_for("the new pods", lambda: len(release.pods()) == 2 * len(old_pods), TIMEOUT_SECONDS)
        release.helm("rollback", "voxmesh", "--wait")
        wait_for("the new pods to go", lambda: release.pods().keys() == old_pods, TIMEOUT_SECONDS)

    with no_request_fails("the last release is upgraded to this tree", release, client):
        replace_link_version(release, image, *flags, first_step=())
    client("use_key", "")
    assert client("status")["http_status"] == 401
    client("use_key", key)

    waits = [f"--set=stages.{stage}.minReadySeconds={TIMEOUT_SECONDS}" for stage in STAGES]
    with no_request_fails("this tree is rolled back to the last release", release, client):
        replace_link_version(release, old_image, *flags, first_step=waits)
    assert client("say", "Hello.") == old_speech


def replace_link_version(release, image, *flags, first_step):
    old_pods, old_gateways = set(release.pods()), set(release.pods("gateway"))
    release.deploy("upgrade", image, *flags, *first_step)
    release.wait_for_rollout("gateway")
    release.wait_until_gone(old_gateways)
    new_pods = release.pods().keys() - old_pods
    release.deploy("upgrade", image, *flags, "--wait")
    release.wait_until_gone(old_pods)
    assert release.pods().keys() == new_pods, "the second upgrade replaces no pod"
    assert all(pod["spec"]["containers"][0]["image"].endswith(image.tag) for pod in release.pods().values())


def undisturbed_speech(client):
    client("begin_speech")
    speech = client("end_speech")
    assert speech["peak"] > 3000, speech
    return speech


@contextmanager
def nothing_lost(event, release, client, expected_speech):
    """A speech that begins before the event and ends after it must have the very samples of an undisturbed one."""
    client("begin_speech")
    with no_request_fails(event, release, client):
        yield
    speech = client("end_speech")
    assert speech == expected_speech, (speech, expected_speech)
    log("ok: a speech that was open meanwhile is the same, sample for sample")


@contextmanager
def no_request_fails(event, release, client):
    log(f"Next, {event}")
    client("begin_traffic")
    yield
    outcomes = client("end_traffic")
    assert set(outcomes) == {"ok"}, outcomes
    statuses = [status for pod in release.pods().values() for status in pod["status"]["containerStatuses"]]
    assert not any(status["restartCount"] for status in statuses), statuses
    log(f"ok: {event}, and none of {len(outcomes)} requests fails")
